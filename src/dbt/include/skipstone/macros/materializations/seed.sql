{# The table is replaced on each run, since the last file's types could round this file's values. #}
{% materialization seed, adapter='skipstone' %}
  {% set target = this.incorporate(type='table') %}
  {% set found = load_cached_relation(target) %}
  {% if found is not none and not found.is_table %}
    {% do exceptions.relation_wrong_type(found, 'table') %}
  {% endif %}
  {% set table = load_agate_table() %}
  {% set rows = table.rows | length %}
  {% do store_result('agate_table', response='OK', agate_table=table) %}

  {% call(existing) skipstone_build(target) %}
    {% call skipstone_keeping_indexes(target, existing) %}
      {% call noop_statement('main', 'INSERT ' ~ rows, 'INSERT', rows) %}
        {{ adapter.load_seed(target, model, table) }}
      {% endcall %}
    {% endcall %}
  {% endcall %}
  {{ return({'relations': [target]}) }}
{% endmaterialization %}
