{# Descriptions as comments, and the catalog of `dbt docs generate`. #}

{% macro skipstone__alter_relation_comment(relation, comment) %}
  comment on {{ relation.type | replace('_', ' ') }} {{ relation.render() }}
  is {{ adapter.literal(comment) }}
{% endmacro %}


{% macro skipstone__alter_column_comment(relation, columns) %}
  {% for name, column in columns.items() %}
    comment on column {{ relation.render() }}.{{ adapter.quote(name) }}
    is {{ adapter.literal(column.description) if column.description else 'null' }};
  {% endfor %}
{% endmacro %}


{% macro skipstone__get_catalog(information_schema, schemas) %}
  {% set query %}
    select table_catalog as table_database, table_schema as table_schema, table_name as table_name,
      table_type as table_type, table_comment as table_comment, null::varchar as table_owner,
      column_name as column_name, ordinal_position as column_index, data_type as column_type,
      column_comment as column_comment
    from ({{ skipstone_relations_sql() }})
    join information_schema.columns using (table_catalog, table_schema, table_name)
    where lower(table_schema) in (
      {%- for schema in schemas %}lower({{ adapter.literal(schema) }}){{ ', ' if not loop.last }}{% endfor -%}
    )
    order by table_schema, table_name, column_index
  {% endset %}
  {{ return(run_query(query)) }}
{% endmacro %}
