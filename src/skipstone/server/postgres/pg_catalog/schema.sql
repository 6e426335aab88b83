-- The part of PostgreSQL's catalog that tools read. A column that contents.py does not fill has the
-- value that it has for an ordinary object there. fact(kind, key) looks a text up in Python.

CREATE TYPE ID AS UINTEGER;  -- an OID. DuckDB's own OID is a BIGINT
CREATE TABLE pg_namespace (oid ID, nspname TEXT, nspowner ID DEFAULT 10, nspacl TEXT[]);
CREATE TABLE pg_class (
  oid ID, relname TEXT, relnamespace ID, relkind TEXT, relowner ID DEFAULT 10,
  relam ID DEFAULT 0, reltype ID DEFAULT 0, reloftype ID DEFAULT 0, reltablespace ID DEFAULT 0,
  relpages INT DEFAULT 0, reltuples REAL DEFAULT -1, reltoastrelid ID DEFAULT 0,
  relhasindex BOOL DEFAULT false, relisshared BOOL DEFAULT false, relpersistence TEXT DEFAULT 'p',
  relnatts SMALLINT DEFAULT 0, relchecks SMALLINT DEFAULT 0, relhasrules BOOL DEFAULT false,
  relhastriggers BOOL DEFAULT false, relhassubclass BOOL DEFAULT false,
  relrowsecurity BOOL DEFAULT false, relforcerowsecurity BOOL DEFAULT false,
  relispopulated BOOL DEFAULT true, relreplident TEXT DEFAULT 'd',
  relispartition BOOL DEFAULT false, relacl TEXT[], reloptions TEXT[], relpartbound TEXT
);
CREATE TABLE pg_attribute (
  attrelid ID, attname TEXT, atttypid ID, attlen SMALLINT, attnum SMALLINT, atttypmod INT,
  attndims INT DEFAULT 0, attnotnull BOOL DEFAULT false, atthasdef BOOL DEFAULT false,
  attidentity TEXT DEFAULT '', attgenerated TEXT DEFAULT '', attisdropped BOOL DEFAULT false,
  attislocal BOOL DEFAULT true, attcollation ID DEFAULT 0, attstorage TEXT DEFAULT 'p',
  attcompression TEXT DEFAULT '', attstattarget INT DEFAULT -1, attacl TEXT[], attoptions TEXT[],
  attfdwoptions TEXT[]
);
CREATE TABLE pg_attrdef (oid ID, adrelid ID, adnum SMALLINT, adbin TEXT);
CREATE TABLE pg_type (
  oid ID, typname TEXT, typlen SMALLINT, typcategory TEXT, typelem ID, typarray ID,
  typinput ID, typnamespace ID DEFAULT 11, typowner ID DEFAULT 10, typtype TEXT DEFAULT 'b',
  typisdefined BOOL DEFAULT true, typdelim TEXT DEFAULT ',', typrelid ID DEFAULT 0,
  typreceive ID DEFAULT 1, typsend ID DEFAULT 1, typnotnull BOOL DEFAULT false,
  typbasetype ID DEFAULT 0, typtypmod INT DEFAULT -1, typndims INT DEFAULT 0,
  typcollation ID DEFAULT 0, typdefault TEXT, typacl TEXT[]
);
CREATE TABLE pg_index (
  indexrelid ID, indrelid ID, indnatts SMALLINT, indnkeyatts SMALLINT, indisunique BOOL,
  indisprimary BOOL, indkey SMALLINT[], indoption SMALLINT[], indclass ID[], indexprs TEXT,
  indcollation ID[], indnullsnotdistinct BOOL DEFAULT false, indisexclusion BOOL DEFAULT false,
  indimmediate BOOL DEFAULT true, indisclustered BOOL DEFAULT false, indisvalid BOOL DEFAULT true,
  indisready BOOL DEFAULT true, indisreplident BOOL DEFAULT false, indpred TEXT
);
CREATE TABLE pg_constraint (
  oid ID, conname TEXT, connamespace ID, contype TEXT, conrelid ID, conkey SMALLINT[],
  conindid ID DEFAULT 0, confrelid ID DEFAULT 0, confkey SMALLINT[], contypid ID DEFAULT 0,
  condeferrable BOOL DEFAULT false, condeferred BOOL DEFAULT false, convalidated BOOL DEFAULT true,
  conparentid ID DEFAULT 0, confupdtype TEXT DEFAULT 'a', confdeltype TEXT DEFAULT 'a',
  confmatchtype TEXT DEFAULT 's', conislocal BOOL DEFAULT true, connoinherit BOOL DEFAULT false,
  conbin TEXT
);
CREATE TABLE pg_description (objoid ID, classoid ID, objsubid INT, description TEXT);
CREATE TABLE pg_sequence (
  seqrelid ID, seqtypid ID DEFAULT 20, seqstart BIGINT, seqincrement BIGINT, seqmax BIGINT,
  seqmin BIGINT, seqcache BIGINT DEFAULT 1, seqcycle BOOL
);
CREATE TABLE pg_settings (name TEXT, setting TEXT);
CREATE TABLE pg_roles (
  oid ID DEFAULT 10, rolname TEXT, rolsuper BOOL, rolinherit BOOL DEFAULT true,
  rolcreaterole BOOL DEFAULT false, rolcreatedb BOOL DEFAULT false, rolcanlogin BOOL DEFAULT true,
  rolreplication BOOL DEFAULT false, rolconnlimit INT DEFAULT -1, rolvaliduntil TIMESTAMPTZ,
  rolbypassrls BOOL DEFAULT false
);
CREATE TABLE pg_database (
  oid ID DEFAULT 5, datname TEXT, datdba ID DEFAULT 10, encoding INT DEFAULT 6,
  datlocprovider TEXT DEFAULT 'c', datistemplate BOOL DEFAULT false, datallowconn BOOL DEFAULT true,
  datconnlimit INT DEFAULT -1, dattablespace ID DEFAULT 0, datcollate TEXT DEFAULT 'C',
  datctype TEXT DEFAULT 'C', daticulocale TEXT, datacl TEXT[]
);
INSERT INTO pg_database (datname) VALUES (current_database());
CREATE TABLE pg_am (oid ID, amname TEXT, amtype TEXT);

-- What a lake does not have.
CREATE TABLE pg_auth_members (roleid ID, member ID);
CREATE TABLE pg_collation (oid ID, collname TEXT, collnamespace ID);
CREATE TABLE pg_depend (
  classid ID, objid ID, objsubid INT, refclassid ID, refobjid ID, refobjsubid INT, deptype TEXT
);
CREATE TABLE pg_enum (oid ID, enumtypid ID, enumsortorder REAL, enumlabel TEXT);
CREATE TABLE pg_extension (oid ID, extname TEXT, extnamespace ID, extversion TEXT);
CREATE TABLE pg_inherits (inhrelid ID, inhparent ID, inhseqno INT, inhdetachpending BOOL);
CREATE TABLE pg_language (oid ID, lanname TEXT);
CREATE TABLE pg_opclass (oid ID, opcname TEXT, opcdefault BOOL);
CREATE TABLE pg_partitioned_table (partrelid ID, partstrat TEXT);
CREATE TABLE pg_policy (
  oid ID, polname TEXT, polrelid ID, polcmd TEXT, polpermissive BOOL, polroles ID[],
  polqual TEXT, polwithcheck TEXT
);
CREATE TABLE pg_proc (
  oid ID, proname TEXT, pronamespace ID, prokind TEXT, prorettype ID, proargtypes ID[],
  proallargtypes ID[], proargmodes TEXT[], proargnames TEXT[], proretset BOOL
);
CREATE TABLE pg_publication (oid ID, pubname TEXT, puballtables BOOL);
CREATE TABLE pg_publication_namespace (oid ID, pnpubid ID, pnnspid ID);
CREATE TABLE pg_publication_rel (oid ID, prpubid ID, prrelid ID, prqual TEXT, prattrs INT[]);
CREATE TABLE pg_range (rngtypid ID, rngsubtype ID, rngmultitypid ID);
CREATE TABLE pg_rewrite (oid ID, rulename TEXT, ev_class ID, ev_enabled TEXT);
CREATE TABLE pg_statistic_ext (
  oid ID, stxrelid ID, stxname TEXT, stxnamespace ID, stxstattarget INT, stxkind TEXT[]
);
CREATE TABLE pg_tablespace (oid ID, spcname TEXT);
CREATE TABLE pg_trigger (
  oid ID, tgrelid ID, tgparentid ID, tgname TEXT, tgenabled TEXT, tgisinternal BOOL,
  tgconstraint ID
);

CREATE MACRO to_regclass(x) AS coalesce(TRY_CAST(x AS ID), fact('regclass', x::TEXT)::ID);
CREATE MACRO to_regtype(x) AS coalesce(TRY_CAST(x AS ID), fact('regtype', x::TEXT)::ID);
CREATE MACRO to_regproc(x) AS if(x LIKE '%array_in', 750, 0)::ID;
CREATE MACRO regclass_name(x) AS fact('class name', x::TEXT);
CREATE MACRO regtype_name(x) AS fact('type name', x::TEXT);
CREATE MACRO format_type(x, m) AS regtype_name(x)
  || if(m >= 4, '(' || ((m - 4) >> 16) || ',' || ((m - 4) & 65535) || ')', '');
CREATE MACRO obj_description(x) AS fact('comment', x || ' 0'), (x, _) AS fact('comment', x || ' 0');
CREATE MACRO col_description(x, n) AS fact('comment', x || ' ' || n);
CREATE MACRO shobj_description(x, _) AS NULL::TEXT;
CREATE MACRO pg_get_expr(x, _) AS x, (x, _, pretty) AS x;
CREATE MACRO pg_get_constraintdef(x) AS fact('definition', x::TEXT),
  (x, _) AS fact('definition', x::TEXT);
CREATE MACRO pg_get_viewdef(x) AS fact('definition', to_regclass(x)::TEXT),
  (x, _) AS fact('definition', to_regclass(x)::TEXT);
CREATE MACRO pg_get_indexdef(x) AS fact('definition', x::TEXT),
  (x, n, _) AS fact('definition', if(n = 0, x::TEXT, x || ' ' || n));
CREATE MACRO pg_get_serial_sequence(x, c) AS fact('sequence', to_regclass(x) || ' ' || c);
CREATE MACRO pg_get_userbyid(x) AS coalesce(fact('owner', x::TEXT), '');
CREATE MACRO pg_table_is_visible(x) AS fact('is on the path', x::TEXT) IS NOT NULL;
CREATE MACRO pg_type_is_visible(_) AS true;
CREATE MACRO pg_function_is_visible(_) AS true;
CREATE MACRO pg_collation_is_visible(_) AS true;
CREATE MACRO has_table_privilege(x, p) AS fact(upper(p), to_regclass(x)::TEXT) IS NOT NULL,
  (_, x, p) AS fact(upper(p), to_regclass(x)::TEXT) IS NOT NULL;
CREATE MACRO has_schema_privilege(x, p) AS true, (_, x, p) AS true;
CREATE MACRO pg_get_keywords() AS TABLE SELECT keyword_name AS word FROM duckdb_keywords();
CREATE MACRO pg_partition_ancestors(_) AS NULL::ID;
CREATE MACRO pg_partition_ancestors(x) AS TABLE SELECT x AS relid, 1 AS depth WHERE false;
CREATE MACRO pg_relation_is_publishable(_) AS false;
CREATE MACRO pg_get_statisticsobjdef_columns(_) AS NULL::TEXT;
CREATE MACRO pg_get_triggerdef(_, pretty) AS NULL::TEXT;
CREATE MACRO pg_get_ruledef(_, pretty) AS NULL::TEXT;
CREATE MACRO pg_get_function_result(_) AS NULL::TEXT;
CREATE MACRO pg_get_function_arguments(_) AS NULL::TEXT;
CREATE MACRO pg_table_size(x) AS fact('size', to_regclass(x)::TEXT)::BIGINT;
CREATE MACRO pg_size_pretty(x) AS format_bytes(x);
CREATE MACRO pg_encoding_to_char(_) AS 'UTF8';
CREATE MACRO pg_is_in_recovery() AS false;
CREATE MACRO pg_advisory_unlock_all() AS NULL::TEXT;
CREATE MACRO pg_my_temp_schema() AS 0;
CREATE MACRO _pg_expandarray(l) AS unnest(list_transform(l, lambda x, n: {x: x, n: n::INT}));
CREATE MACRO array_upper(l, _) AS nullif(len(l), 0);
CREATE MACRO quote_ident(x) AS
  if(regexp_full_match(x, '[a-z_][a-z0-9_]*'), x, '"' || replace(x, '"', '""') || '"');
CREATE MACRO pg_backend_pid() AS fact('process_id', '')::INTEGER;
CREATE MACRO version() AS fact('version', '');
CREATE MACRO current_setting(name) AS fact('setting', lower(name)),
  (name, _) AS fact('setting', lower(name));
CREATE MACRO set_config(name, value, _) AS if(
  lower(name) = 'jit' OR current_setting(name) = value, value, error('Use SET to change ' || name)
);
CREATE MACRO current_schemas(all_) AS
  if(all_, ['pg_catalog'], []) || fact('path', '')::JSON::TEXT[];
CREATE MACRO current_schema() AS current_schemas(false)[1];

CREATE VIEW pg_tables AS
  SELECT nspname AS schemaname, relname AS tablename, pg_get_userbyid(relowner) AS tableowner,
    NULL::TEXT AS tablespace, relhasindex AS hasindexes
  FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace WHERE relkind = 'r';
CREATE VIEW pg_views AS
  SELECT nspname AS schemaname, relname AS viewname, pg_get_userbyid(relowner) AS viewowner,
    pg_get_viewdef(c.oid) AS definition
  FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE relkind = 'v';
CREATE VIEW pg_matviews AS
  SELECT nspname AS schemaname, relname AS matviewname, pg_get_userbyid(relowner) AS matviewowner,
    true AS ispopulated, pg_get_viewdef(c.oid) AS definition
  FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE relkind = 'm';
CREATE VIEW pg_indexes AS
  SELECT nspname AS schemaname, t.relname AS tablename, i.relname AS indexname,
    NULL::TEXT AS tablespace, pg_get_indexdef(i.oid) AS indexdef
  FROM pg_index JOIN pg_class i ON i.oid = indexrelid JOIN pg_class t ON t.oid = indrelid
    JOIN pg_namespace n ON n.oid = t.relnamespace;
CREATE VIEW pg_user AS
  SELECT rolname AS usename, oid AS usesysid, rolsuper AS usesuper FROM pg_roles;
