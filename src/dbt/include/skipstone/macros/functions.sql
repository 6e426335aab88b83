{# dbt's portable functions, where its default is not DuckDB's SQL. #}

{% macro skipstone__current_timestamp() -%}
  now()
{%- endmacro %}


{# In UTC, so that the order of a snapshot's rows does not depend on the zone of each run. #}
{% macro skipstone__snapshot_get_time() -%}
  timezone('UTC', now())
{%- endmacro %}


{% macro skipstone__snapshot_string_as_time(timestamp) -%}
  timestamp {{ adapter.literal(timestamp) }}
{%- endmacro %}


{% macro skipstone__get_binding_char() %}
  {{ return('?') }}
{% endmacro %}


{% macro skipstone__dateadd(datepart, interval, from_date_or_timestamp) -%}
  ({{ from_date_or_timestamp }} + ({{ interval }}) * interval {{ adapter.literal('1 ' ~ datepart) }})
{%- endmacro %}


{# dbt counts the boundaries that are crossed, and its weeks start on Sunday. #}
{% macro skipstone__datediff(first_date, second_date, datepart) -%}
  {%- if datepart | lower == 'week' -%}
    (date_diff('day', date_trunc('week', ({{ first_date }})::date + 1),
      date_trunc('week', ({{ second_date }})::date + 1)) // 7)
  {%- else -%}
    date_diff({{ adapter.literal(datepart) }}, ({{ first_date }})::timestamp, ({{ second_date }})::timestamp)
  {%- endif -%}
{%- endmacro %}


{% macro skipstone__safe_cast(field, type) -%}
  try_cast({{ field }} as {{ type }})
{%- endmacro %}


{% macro skipstone__split_part(string_text, delimiter_text, part_number) -%}
  split_part({{ string_text }}, {{ delimiter_text }}, {{ part_number }})
{%- endmacro %}


{% macro skipstone__listagg(measure, delimiter_text, order_by_clause, limit_num) -%}
  {%- if limit_num -%}
    array_to_string(list({{ measure }} {{ order_by_clause or '' }})
      filter (({{ measure }}) is not null)[:{{ limit_num }}], {{ delimiter_text }})
  {%- else -%}
    string_agg({{ measure }}, {{ delimiter_text }} {{ order_by_clause or '' }})
  {%- endif -%}
{%- endmacro %}
