{% materialization view, adapter='skipstone' %}
  {% set target = this.incorporate(type='view') %}
  {% call(existing) skipstone_build(target) %}
    {% call statement('main') %}
      {{ get_create_view_as_sql(target, sql) }}
    {% endcall %}
  {% endcall %}
  {{ return({'relations': [target]}) }}
{% endmaterialization %}


{% macro skipstone__create_view_as(relation, sql) -%}
  {%- do skipstone_check_contract(sql) -%}
  {{ config.get('sql_header') or '' }}
  create or replace view {{ relation.render() }} as (
    {{ sql }}
  );
{%- endmacro %}


{% macro skipstone_check_contract(query) %}
  {% set contract = config.get('contract') %}
  {% if contract and contract.enforced %}
    {% do get_assert_columns_equivalent(query) %}
  {% endif %}
{% endmacro %}
