{# Listing and changing schemas, relations and columns. #}

{% macro skipstone__list_schemas(database) %}
  {{ return(run_query(
    "select schema_name from information_schema.schemata where catalog_name = 'skipstone'")) }}
{% endmacro %}


{% macro skipstone__check_schema_exists(information_schema, schema) %}
  {% set query %}
    select count(*) from information_schema.schemata
    where catalog_name = 'skipstone' and lower(schema_name) = lower({{ adapter.literal(schema) }})
  {% endset %}
  {{ return(run_query(query)) }}
{% endmacro %}


{# The lake's tables and views. information_schema alone does not tell the materialized ones. #}
{% macro skipstone_relations_sql() %}
  select t.table_catalog, t.table_schema, t.table_name, t.table_comment,
    if(m.name is null, t.table_type, 'MATERIALIZED VIEW') as table_type
  from information_schema.tables t
  left join (show materialized views) m on m.schema = t.table_schema and m.name = t.table_name
  where t.table_catalog = 'skipstone'
{% endmacro %}


{% macro skipstone__list_relations_without_caching(schema_relation) %}
  {% set schema = adapter.literal(schema_relation.schema) %}
  {% set query %}
    select table_catalog, table_name, {{ schema }} as table_schema,
      case table_type
        when 'VIEW' then 'view' when 'MATERIALIZED VIEW' then 'materialized_view' else 'table'
      end as kind
    from ({{ skipstone_relations_sql() }})
    where lower(table_schema) = lower({{ schema }})
  {% endset %}
  {{ return(run_query(query)) }}
{% endmacro %}


{% macro skipstone__get_columns_in_relation(relation) %}
  {% set query %}
    {% if relation.schema %}
      select column_name, data_type from information_schema.columns
      where table_catalog = {{ adapter.literal(relation.database or 'skipstone') }}
        and lower(table_schema) = lower({{ adapter.literal(relation.schema) }})
        and lower(table_name) = lower({{ adapter.literal(relation.identifier) }})
      order by ordinal_position
    {% else %}
      describe {{ relation.render() }}
    {% endif %}
  {% endset %}
  {% set columns = [] %}
  {% for row in run_query(query) %}
    {% do columns.append(api.Column(row[0], row[1])) %}
  {% endfor %}
  {{ return(columns) }}
{% endmacro %}


{# A temporary table belongs to the connection, and so has no schema. It goes when that closes. #}
{% macro skipstone__make_temp_relation(base_relation, suffix) %}
  {{ return(api.Relation.create(identifier=base_relation.identifier ~ suffix, type='table')) }}
{% endmacro %}


{% macro skipstone__rename_relation(from_relation, to_relation) %}
  {% call statement('rename_relation') %}
    alter {{ (from_relation.type or 'table') | replace('_', ' ') }} {{ from_relation.render() }}
    rename to {{ adapter.quote(to_relation.identifier) }}
  {% endcall %}
{% endmacro %}


{% macro skipstone__alter_column_type(relation, column_name, new_column_type) %}
  {% call statement('alter_column_type') %}
    alter table {{ relation.render() }} alter {{ adapter.quote(column_name) }} type {{ new_column_type }}
  {% endcall %}
{% endmacro %}


{% macro skipstone__alter_relation_add_remove_columns(relation, add_columns, remove_columns) %}
  {% for column in add_columns or [] %}
    {% call statement('add_column') %}
      alter table {{ relation.render() }} add column {{ column.quoted }} {{ column.data_type }}
    {% endcall %}
  {% endfor %}
  {% for column in remove_columns or [] %}
    {% call statement('drop_column') %}
      alter table {{ relation.render() }} drop column {{ column.quoted }}
    {% endcall %}
  {% endfor %}
{% endmacro %}
