{% materialization incremental, adapter='skipstone' %}
  {% set target = this.incorporate(type='table') %}
  {% set strategy = adapter.get_incremental_strategy_macro(
    context, config.get('incremental_strategy') or 'default') %}

  {% call(existing) skipstone_build(target) %}
    {% if existing is none or should_full_refresh() %}
      {% do skipstone_replace_table(target, existing, sql) %}
    {% else %}
      {% set new_rows = make_temp_relation(target) %}
      {% call statement('new_rows') %}
        {{ get_create_table_as_sql(true, new_rows, sql) }}
      {% endcall %}
      {# First, since an index may stand in the way of dropping a column. #}
      {% do adapter.drop_stale_indexes(target, config.get('indexes') or []) %}
      {% set on_change = incremental_validate_on_schema_change(config.get('on_schema_change')) %}
      {% set columns = process_schema_changes(on_change, new_rows, target)
        or adapter.get_columns_in_relation(target) %}
      {% call statement('main') %}
        {{ strategy({
          'target_relation': target,
          'temp_relation': new_rows,
          'unique_key': config.get('unique_key'),
          'dest_columns': columns,
          'incremental_predicates': config.get('predicates') or config.get('incremental_predicates'),
        }) }}
      {% endcall %}
      {% do create_indexes(target) %}
    {% endif %}
  {% endcall %}
  {{ return({'relations': [target]}) }}
{% endmaterialization %}


{% macro skipstone__get_incremental_default_sql(arguments) %}
  {% set strategy = get_incremental_merge_sql if arguments.unique_key else get_incremental_append_sql %}
  {{ return(strategy(arguments)) }}
{% endmacro %}


{# A bare NULL has a type of its own, but fits a column of any type. #}
{% macro skipstone__diff_column_data_types(source_columns, target_columns) %}
  {% set typed = source_columns | rejectattr('dtype', 'equalto', '"NULL"') | list %}
  {{ return(default__diff_column_data_types(typed, target_columns)) }}
{% endmacro %}


{# A batch replaces the rows of its period. #}
{% macro skipstone__get_incremental_microbatch_sql(arguments) %}
  {% set time = config.get('event_time') %}
  delete from {{ arguments.target_relation }} as DBT_INTERNAL_DEST
  where {{ time }} >= {{ adapter.literal(model.batch.event_time_start) }}
    and {{ time }} < {{ adapter.literal(model.batch.event_time_end) }}
    {% for predicate in arguments.incremental_predicates or [] %} and ({{ predicate }}) {% endfor %};
  {{ get_incremental_append_sql(arguments) }}
{% endmacro %}
