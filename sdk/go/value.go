package watchd

import (
	"cmp"
	"encoding/hex"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"

	"watchd/internal/sqltext"
)

// valueType says which texts are values of a column, and which of them are the same value.
type valueType struct {
	// normalize gives equal values one text, and reports whether it was given a value.
	normalize func(string) (string, bool)
	expected  string
}

var (
	booleanType = &valueType{normalizeBoolean, sqltext.ExpectedBool}
	integerType = &valueType{normalizeInteger, sqltext.ExpectedInteger}
	numericType = &valueType{normalizeNumeric, sqltext.ExpectedNumber}
	textType    = &valueType{normalizeText, sqltext.ExpectedText}
	paddedType  = &valueType{normalizePadded, textType.expected}
	// otherType is an enum, a domain or a rarer type, of which a schema gives only the name.
	otherType = &valueType{normalizeText, textType.expected}
	// nestedType is an array or JSON, whose many spellings are not compared here.
	nestedType = &valueType{func(string) (string, bool) { return "", false }, "a column that is not an array or JSON"}
)

var valueTypes = map[string]*valueType{
	"boolean":                     booleanType,
	"smallint":                    integerType,
	"integer":                     integerType,
	"bigint":                      integerType,
	"oid":                         integerType,
	"numeric":                     numericType,
	"real":                        {floatNormalizer(32), numericType.expected},
	"double precision":            {floatNormalizer(64), numericType.expected},
	"text":                        textType,
	"name":                        textType,
	"character varying":           textType,
	"character":                   paddedType,
	"bpchar":                      paddedType,
	"uuid":                        {normalizeUUID, sqltext.ExpectedUUID},
	"bytea":                       {normalizeBytea, sqltext.ExpectedBytea},
	"date":                        {instantNormalizer(sqltext.Date), sqltext.ExpectedDate},
	"time without time zone":      {normalizeTime, sqltext.ExpectedTime},
	"timestamp without time zone": {instantNormalizer(sqltext.Timestamp), sqltext.ExpectedTimestamp},
	"timestamp with time zone":    {instantNormalizer(sqltext.Timestamptz), sqltext.ExpectedTimestamptz},
	"json":                        nestedType,
	"jsonb":                       nestedType,
}

var modifierPattern = regexp.MustCompile(`\([-0-9,]+\)`)

func typeOf(column Column) *valueType {
	if strings.HasSuffix(column.Type, "[]") {
		return nestedType
	}
	return cmp.Or(valueTypes[modifierPattern.ReplaceAllString(column.Type, "")], otherType)
}

// fold gives one text to values that are equal in some type, for a column whose type is not known.
func fold(text string) string {
	for _, normalize := range []func(string) (string, bool){
		normalizeUUID, normalizeNumeric, normalizeBoolean, instantNormalizer(sqltext.Timestamptz), normalizeTime,
	} {
		if normal, isValue := normalize(text); isValue {
			return normal
		}
	}
	return strings.ToLower(strings.TrimRight(text, " "))
}

func normalizeText(text string) (string, bool) { return text, sqltext.IsText(text) }

func normalizePadded(text string) (string, bool) { return normalizeText(strings.TrimRight(text, " ")) }

func normalizeBoolean(text string) (string, bool) {
	value, isBool := sqltext.Bool(text)
	return strconv.FormatBool(value), isBool
}

func normalizeInteger(text string) (string, bool) {
	number, err := strconv.ParseInt(text, 10, 64)
	return strconv.FormatInt(number, 10), err == nil
}

func floatNormalizer(bits int) func(string) (string, bool) {
	return func(text string) (string, bool) {
		number, err := strconv.ParseFloat(text, bits)
		// Negative zero equals zero.
		if number == 0 {
			return "0", err == nil
		}
		return strconv.FormatFloat(number, 'g', -1, bits), err == nil
	}
}

func normalizeInfinity(text string) (string, bool) {
	sign := sqltext.Infinity(text)
	return fmt.Sprint("infinity*", sign), sign != 0
}

func normalizeNumeric(text string) (string, bool) {
	if number, isFinite := sqltext.ParseDecimal(text); isFinite {
		return fmt.Sprint(number), true
	}
	if strings.EqualFold(text, "nan") {
		return "nan", true
	}
	return normalizeInfinity(text)
}

func normalizeUUID(text string) (string, bool) {
	bytes, isUUID := sqltext.UUID(text)
	return hex.EncodeToString(bytes), isUUID
}

func normalizeBytea(text string) (string, bool) {
	bytes, isBytea := sqltext.Bytea(text)
	return hex.EncodeToString(bytes), isBytea
}

func normalizeTime(text string) (string, bool) {
	sinceMidnight, isTime := sqltext.Time(text)
	return sinceMidnight.String(), isTime
}

func instantNormalizer(parse func(string) (time.Time, bool)) func(string) (string, bool) {
	return func(text string) (string, bool) {
		if instant, isFinite := parse(text); isFinite {
			return fmt.Sprintf("%d.%09d", instant.Unix(), instant.Nanosecond()), true
		}
		return normalizeInfinity(text)
	}
}
