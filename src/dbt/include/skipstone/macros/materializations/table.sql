{% materialization table, adapter='skipstone' %}
  {% set target = this.incorporate(type='table') %}
  {% call(existing) skipstone_build(target) %}
    {% do skipstone_replace_table(target, existing, sql) %}
  {% endcall %}
  {{ return({'relations': [target]}) }}
{% endmaterialization %}


{% macro skipstone_replace_table(relation, existing, query) %}
  {% call skipstone_keeping_indexes(relation, existing) %}
    {% call statement('main') %}
      {{ get_create_table_as_sql(false, relation, query) }}
    {% endcall %}
  {% endcall %}
{% endmacro %}


{# Lets the caller replace a table, which then has its config's indexes and those made by hand. #}
{% macro skipstone_keeping_indexes(relation, existing) %}
  {% if existing %}
    {% do adapter.drop_stale_indexes(relation, config.get('indexes') or []) %}
  {% endif %}
  {% set unique = adapter.unique_indexes(relation) if existing else {} %}
  {{ caller() }}
  {% do adapter.restore_unique_indexes(relation, unique) %}
  {% do create_indexes(relation) %}
{% endmacro %}


{% macro skipstone__create_table_as(temporary, relation, sql) -%}
  {%- set contract = config.get('contract') -%}
  {%- set has_contract = contract and contract.enforced -%}
  {%- if has_contract -%}
    {%- do get_assert_columns_equivalent(sql) -%}
    {%- set sql = get_select_subquery(sql) -%}
  {%- endif -%}
  {{ config.get('sql_header') or '' }}
  {% if temporary -%}
    create or replace temporary table {{ relation.include(database=false, schema=false) }}
  {%- else -%}
    create or replace table {{ relation.render() }} {{ adapter.table_clauses(model, has_contract) }}
  {%- endif %} as (
    {{ sql }}
  );
  {%- if has_contract and not temporary %}
    {%- for change in adapter.constraint_changes(model) %}
  alter table {{ relation.render() }} {{ change }};
    {%- endfor %}
  {%- endif %}
{%- endmacro %}


{% macro skipstone__create_indexes(relation) %}
  {% do adapter.create_missing_indexes(relation, config.get('indexes') or []) %}
{% endmacro %}
