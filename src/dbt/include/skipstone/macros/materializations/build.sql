{#
  The steps that all materializations share. The caller gets the relation that it may replace or
  add to, or none, and runs the statement `main`.

  dbt's own materializations build under another name and then rename. But a table's indexes,
  history, grants and publication would leave with the old table. So a relation is replaced in
  place, in one transaction: readers see the old one or the new one, and a failure changes nothing.
#}
{% macro skipstone_build(target) %}
  {% set existing = load_cached_relation(target) %}
  {% set changes_kind = existing is not none and existing.type != target.type %}

  {{ run_hooks(pre_hooks, inside_transaction=false) }}
  {{ run_hooks(pre_hooks, inside_transaction=true) }}
  {% if changes_kind %}
    {# No CASCADE, which would drop materialized views that this run may not make again. #}
    {% call statement('drop_other_kind') %}
      drop {{ existing.type | replace('_', ' ') }} if exists {{ existing.render() }}
    {% endcall %}
  {% endif %}

  {{ caller(none if changes_kind else existing) }}

  {% do persist_docs(target, model) %}
  {{ run_hooks(post_hooks, inside_transaction=true) }}
  {% do adapter.commit() %}
  {% if changes_kind %}
    {% do adapter.cache_dropped(existing) %}
  {% endif %}
  {% do apply_grants(target, config.get('grants'), should_revoke=true) %}
  {{ run_hooks(post_hooks, inside_transaction=false) }}
{% endmacro %}
