{# Grants. A rebuild keeps them, so dbt compares them with the config. #}

{% macro skipstone__get_show_grant_sql(relation) %}
  select grantee, lower(privilege) as privilege_type from (show grants)
  where object_kind in ('table', 'view', 'materialized view') and privilege != 'OWNER'
    and lower(object) = lower({{ adapter.literal(relation.schema ~ '.' ~ relation.identifier) }})
{% endmacro %}


{% macro skipstone__get_grant_sql(relation, privilege, grantees) %}
  grant {{ skipstone_privilege(privilege) }} on {{ relation.render() }}
  to {{ get_quoted_csv(grantees) }}
{% endmacro %}


{% macro skipstone_privilege(name) %}
  {% if not name.isalpha() %}
    {% do exceptions.raise_compiler_error('A privilege is one word, such as select, unlike: ' ~ name) %}
  {% endif %}
  {{ return(name) }}
{% endmacro %}


{# Grants cannot be part of a transaction, and dbt's snapshots apply them inside one. #}
{% macro skipstone__call_dcl_statements(statements) %}
  {% for each in statements %}
    {% do adapter.run_after_commit(each) %}
  {% endfor %}
{% endmacro %}
