-- Every character of the database's encoding beyond ASCII that converts to UTF-8, as pairs of hex:
-- its bytes, a colon, and its UTF-8. Only an error tells that one does not convert, so this needs
-- PL/pgSQL to catch those, and a setting to carry the result out of the block.
DO $$
DECLARE
  encoding name := getdatabaseencoding();
  longest int := pg_encoding_max_length(pg_char_to_encoding(encoding));
  candidate bytea;
  converted bytea;
  pairs text[] := '{}';
BEGIN
  FOR candidate IN
    -- Every multibyte encoding that a database can have, but UTF8, is a kind of EUC: two bytes from
    -- A1 to FE, perhaps after a prefix that selects another plane, or 8E and one such byte.
    WITH euc AS (SELECT to_hex(byte) AS byte FROM generate_series(161, 254) byte WHERE longest > 1),
    planes AS (
      SELECT '' AS prefix
      UNION ALL SELECT '8f' WHERE longest = 3
      UNION ALL SELECT '8e' || to_hex(plane) FROM generate_series(161, 167) plane WHERE longest = 4)
    SELECT decode(to_hex(byte), 'hex') FROM generate_series(128, 255) byte
    UNION ALL SELECT decode('8e' || byte, 'hex') FROM euc
    UNION ALL SELECT decode(prefix || first.byte || second.byte, 'hex') FROM planes, euc first, euc second
  LOOP
    BEGIN
      converted := convert(candidate, encoding, 'UTF8');
    EXCEPTION WHEN untranslatable_character OR character_not_in_repertoire THEN
      CONTINUE;
    END;
    pairs := array_append(pairs, encode(candidate, 'hex') || ':' || encode(converted, 'hex'));
  END LOOP;
  PERFORM set_config('watchd.charset', array_to_string(pairs, ' '), false);
END $$;
SELECT current_setting('watchd.charset')
