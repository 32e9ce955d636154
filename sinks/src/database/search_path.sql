-- $1, and then the search path that the role or the database would have had. The target's own
-- functions may count on that.
SELECT set_config('search_path', concat_ws(', ', $1::text, (
  SELECT substr(setting, length('search_path=') + 1)
  FROM pg_db_role_setting, unnest(setconfig) setting
  WHERE starts_with(setting, 'search_path=')
    AND setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
    AND setrole IN (0, (SELECT oid FROM pg_roles WHERE rolname = session_user))
  ORDER BY setrole = 0, setdatabase = 0
  LIMIT 1)), false)
