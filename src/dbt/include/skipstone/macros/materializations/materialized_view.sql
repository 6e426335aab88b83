{# A view whose query and order are unchanged is only refreshed, which reads only what is new. #}
{% materialization materialized_view, adapter='skipstone' %}
  {% set target = this.incorporate(type='materialized_view') %}
  {% set definition = (adapter.cluster_clause(model) ~ ' AS\n(\n' ~ sql ~ '\n)') | trim %}
  {% set on_change = config.get('on_configuration_change') %}
  {% for name in ['indexes', 'primary_key', 'partition_by', 'properties'] if config.get(name) %}
    {% do exceptions.warn(target ~ ' is a materialized view, so its ' ~ name ~ ' is ignored.') %}
  {% endfor %}

  {% call(existing) skipstone_build(target) %}
    {% do skipstone_check_contract(sql) %}
    {% set replace = existing is none or should_full_refresh() %}
    {% set changed = not replace and not skipstone_view_has_definition(target, definition) %}
    {% set notice = 'The definition of ' ~ target ~ ' has changed, and on_configuration_change is '
      ~ on_change ~ '.' %}
    {% if changed and on_change == 'fail' %}
      {% do exceptions.raise_fail_fast_error(notice) %}
    {% elif changed and on_change == 'continue' %}
      {% do exceptions.warn(notice) %}
    {% endif %}

    {% call statement('main') %}
      {{ config.get('sql_header') or '' }}
      {% if replace or (changed and on_change == 'apply') %}
        create or replace materialized view {{ target.render() }} {{ definition }}
      {% else %}
        refresh materialized view {{ target.render() }}
      {% endif %}
    {% endcall %}
  {% endcall %}
  {{ return({'relations': [target]}) }}
{% endmaterialization %}


{% macro skipstone_view_has_definition(relation, definition) %}
  {% set shown = run_query('show create view ' ~ relation.render())[0][0] %}
  {% set name = adapter.quote(relation.identifier) %}
  {{ return((name ~ ' ' ~ definition ~ ';') in shown) }}
{% endmacro %}
