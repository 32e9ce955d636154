-- What a migration can change, published or not, as one JSON document from one snapshot.
-- It reads catalogs only and locks no table. $1: the publication.
-- Columns that older servers lack are read through to_jsonb.
WITH publication AS (
  SELECT * FROM pg_publication WHERE pubname = $1
), listed AS (
  SELECT prrelid, r.oid, to_jsonb(r) ->> 'prqual' AS filter, to_jsonb(r) -> 'prattrs' AS columns
  FROM pg_publication_rel r JOIN publication p ON p.oid = prpubid
), tables AS (
  SELECT c.*, nspname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
  WHERE relkind IN ('r', 'p', 'f') AND relpersistence <> 't' AND c.oid >= 16384
), migrator AS (
  SELECT coalesce(
    (SELECT relowner FROM tables GROUP BY relowner
     ORDER BY count(*) FILTER (WHERE oid IN (SELECT prrelid FROM listed)) DESC, count(*) DESC, relowner LIMIT 1),
    (SELECT datdba FROM pg_database WHERE datname = current_database())) AS oid
), grantees AS NOT MATERIALIZED (
  SELECT oid, rolname FROM pg_roles UNION ALL SELECT 0, 'public'
)
SELECT json_build_object(
  'major', current_setting('server_version_num')::int / 10000,
  'reader', json_build_object(
    'name', current_user,
    'roles', ARRAY(SELECT rolname FROM grantees WHERE CASE oid WHEN 0 THEN true ELSE pg_has_role(oid, 'USAGE') END),
    'bypasses_policies', (SELECT rolsuper OR rolbypassrls FROM pg_roles WHERE rolname = current_user)),
  'migrator', (SELECT pg_get_userbyid(oid) FROM migrator),
  'search_path', coalesce((
    SELECT substr(setting, length('search_path=') + 1) FROM pg_db_role_setting, unnest(setconfig) setting
    WHERE setting LIKE 'search\_path=%' AND setrole IN (0, (SELECT oid FROM migrator))
      AND setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
    ORDER BY setrole DESC, setdatabase DESC LIMIT 1), '"$user", public'),
  'publication', (
    SELECT json_build_object(
      'oid', oid::int8, 'all_tables', puballtables, 'via_root', pubviaroot,
      'complete', pubinsert AND pubupdate AND pubdelete AND pubtruncate,
      'generated', coalesce(to_jsonb(p) ->> 'pubgencols' = 's', false))
    FROM publication p),
  'schemas', (
    SELECT json_object_agg(nspname, json_build_object(
      'listing', (SELECT s.oid::int8 FROM {publication_namespace} s JOIN publication p ON p.oid = pnpubid WHERE pnnspid = n.oid),
      'users', ARRAY(
        SELECT rolname FROM aclexplode(coalesce(nspacl, acldefault('n', nspowner))) JOIN grantees g ON g.oid = grantee
        WHERE privilege_type = 'USAGE')))
    FROM pg_namespace n),
  'default_grants', ARRAY(
    SELECT json_build_object(
      'owner', pg_get_userbyid(defaclrole), 'on_tables', defaclobjtype = 'r', 'grantee', rolname,
      'schema', (SELECT nspname FROM pg_namespace WHERE oid = defaclnamespace))
    FROM pg_default_acl, aclexplode(defaclacl) JOIN grantees g ON g.oid = grantee
    WHERE (defaclobjtype, privilege_type) IN (('r', 'SELECT'), ('n', 'USAGE'))),
  'tables', (SELECT coalesce(json_object_agg(c.oid, json_build_object(
      'schema', nspname, 'name', relname, 'kind', relkind, 'row_type', reltype::int8,
      'logged', relpersistence = 'p', 'identity', relreplident, 'is_partition', relispartition,
      'parents', ARRAY(SELECT inhparent::int8 FROM pg_inherits WHERE inhrelid = c.oid AND NOT inhdetachpending),
      'owner', pg_get_userbyid(relowner), 'has_policies', relrowsecurity, 'forces_policies', relforcerowsecurity,
      'readers', ARRAY(
        SELECT rolname FROM aclexplode(coalesce(relacl, acldefault('r', relowner))) JOIN grantees g ON g.oid = grantee
        WHERE privilege_type = 'SELECT'),
      'listing', (
        SELECT json_build_object(
          'oid', l.oid::int8, 'columns', columns,
          'filter', CASE WHEN filter IS NOT NULL THEN ARRAY(
            SELECT attnum FROM pg_attribute WHERE attrelid = c.oid AND filter ~ (':varattno ' || attnum || '\M') ORDER BY attnum) END)
        FROM listed l WHERE prrelid = c.oid),
      'last_column', relnatts, 'has_toast', reltoastrelid <> 0,
      'columns', ARRAY(
        SELECT json_build_object(
          'number', attnum, 'name', attname, 'not_null', attnotnull, 'generated', attgenerated, 'is_local', attislocal,
          'backfilled', atthasmissing,
          'type', json_build_object(
            'oid', atttypid::int8,
            'modifiers', CASE atttypmod WHEN -1 THEN '{}' ELSE coalesce(
              string_to_array(substring(format_type(atttypid, atttypmod) FROM '\((.*)\)'), ','), ARRAY[atttypmod::text]) END),
          'inputs', ARRAY(
            SELECT (regexp_matches(adbin::text, ':varattno (\d+)', 'g'))[1]::int2
            FROM pg_attrdef WHERE adrelid = c.oid AND adnum = attnum AND attgenerated <> ''),
          'readers', ARRAY(
            SELECT rolname FROM aclexplode(attacl) JOIN grantees g ON g.oid = grantee WHERE privilege_type = 'SELECT'))
        FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum),
      'indexes', ARRAY(
        SELECT json_build_object(
          'oid', indexrelid::int8, 'name', (SELECT relname FROM pg_class WHERE oid = indexrelid),
          'parent', (SELECT inhparent::int8 FROM pg_inherits WHERE inhrelid = indexrelid),
          'is_constraint', EXISTS (SELECT FROM pg_constraint WHERE conrelid = c.oid AND conindid = indexrelid AND contype IN ('p', 'u')),
          'primary', indisprimary, 'identity', indisreplident, 'immediate', indimmediate,
          'columns', (indkey::int2[])[0:indnkeyatts - 1], 'included', (indkey::int2[])[indnkeyatts:])
        FROM pg_index
        WHERE indrelid = c.oid AND indisunique AND indisvalid AND indpred IS NULL AND indexprs IS NULL
        ORDER BY indexrelid))), '{}')
    FROM tables c),
  'types', (
    SELECT json_object_agg(t.oid, json_build_object(
      'schema', nspname, 'name', typname, 'array', typarray::int8, 'base', nullif(typbasetype, 0)::int8,
      'is_checked', typtype = 'd' AND (typnotnull OR typtypmod <> -1 OR EXISTS (SELECT FROM pg_constraint WHERE contypid = t.oid)),
      'has_default', typdefaultbin IS NOT NULL, 'is_composite', typtype = 'c',
      'parts', ARRAY(
        SELECT typelem::int8 WHERE typelem <> 0
        UNION SELECT atttypid::int8 FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped
        UNION SELECT rngsubtype::int8 FROM pg_range WHERE t.oid IN (rngtypid, rngmultitypid))))
    FROM pg_type t JOIN pg_namespace n ON n.oid = typnamespace),
  'binary_casts', ARRAY(SELECT json_build_array(castsource::int8, casttarget::int8) FROM pg_cast WHERE castmethod = 'b'),
  'functions', ARRAY(
    SELECT DISTINCT jsonb_build_object(
      'schema', nspname, 'name', proname, 'is_volatile', provolatile = 'v', 'is_compiled', lanname IN ('internal', 'c'))
    FROM pg_proc JOIN pg_namespace n ON n.oid = pronamespace JOIN pg_language l ON l.oid = prolang)
)::text
