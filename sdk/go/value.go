package watchd

import (
	"cmp"
	"encoding/hex"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"
)

// valueType says which texts are values of a column, and which of them are the same value.
type valueType struct {
	// normalize gives equal values one text, and reports whether it was given a value.
	normalize func(string) (string, bool)
	expected  string
}

var (
	booleanType = &valueType{normalizeBoolean, "true or false"}
	integerType = &valueType{normalizeInteger, "a whole number that fits in 64 bits, such as 42"}
	numericType = &valueType{normalizeNumeric, "a number, such as 12.5 or 1e3"}
	textType    = &valueType{normalizeText, "UTF-8 text with no NUL"}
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
	"uuid":                        {normalizeUUID, "32 hex digits, such as a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"},
	"bytea":                       {normalizeBytea, `\x and pairs of hex digits, such as \x00ff`},
	"date":                        {normalizeDate, "a date such as 2024-01-31"},
	"time without time zone":      {normalizeTime, "a time such as 13:45:00"},
	"timestamp without time zone": {normalizeTimestamp, "a timestamp with no time zone, such as 2024-01-31 13:45:00"},
	"timestamp with time zone":    {normalizeTimestamptz, "a timestamp such as 2024-01-31T13:45:00Z"},
	"json":                        nestedType,
	"jsonb":                       nestedType,
}

var (
	modifierPattern = regexp.MustCompile(`\([-0-9,]+\)`)
	numericPattern  = regexp.MustCompile(`^([-+]?)(\d*)(?:\.(\d*))?(?:[eE]([-+]?\d{1,9}))?$`)
	// Digits past the microsecond would have to be rounded, which could name another row.
	timePattern      = regexp.MustCompile(`^(\d\d?):([0-5]\d)(?::([0-5]\d)(?:\.(\d{1,6})0*)?)?$`)
	offsetPattern    = regexp.MustCompile(`^([-+])(0?\d|1[0-5])(?::?([0-5]\d)(?::([0-5]\d))?)?$`)
	timestampPattern = regexp.MustCompile(`^(\d{4,7})-(\d\d?)-(\d\d?)(?:[ Tt]([\d:.]+) *([Zz]|[-+][\d:]+)?)?( BC)?$`)
)

func typeOf(column Column) *valueType {
	if strings.HasSuffix(column.Type, "[]") {
		return nestedType
	}
	return cmp.Or(valueTypes[modifierPattern.ReplaceAllString(column.Type, "")], otherType)
}

// fold gives one text to values that are equal in some type, for a column whose type is not known.
func fold(text string) string {
	for _, normalize := range []func(string) (string, bool){
		normalizeUUID, normalizeNumeric, normalizeBoolean, normalizeTimestamptz, normalizeTime,
	} {
		if normal, isValue := normalize(text); isValue {
			return normal
		}
	}
	return strings.ToLower(strings.TrimRight(text, " "))
}

func normalizeText(text string) (string, bool) {
	return text, utf8.ValidString(text) && !strings.Contains(text, "\x00")
}

func normalizePadded(text string) (string, bool) { return normalizeText(strings.TrimRight(text, " ")) }

func normalizeBoolean(text string) (string, bool) {
	switch strings.ToLower(text) {
	case "t", "true", "yes", "on", "1":
		return "t", true
	case "f", "false", "no", "off", "0":
		return "f", true
	}
	return "", false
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
	switch strings.ToLower(text) {
	case "infinity", "+infinity", "inf", "+inf":
		return "infinity", true
	case "-infinity", "-inf":
		return "-infinity", true
	}
	return "", false
}

// normalizeNumeric keeps every digit, which a float would not.
func normalizeNumeric(text string) (string, bool) {
	if strings.EqualFold(text, "nan") {
		return "nan", true
	}
	parts := numericPattern.FindStringSubmatch(text)
	if parts == nil {
		return normalizeInfinity(text)
	}
	sign, whole, fraction, power := strings.TrimPrefix(parts[1], "+"), parts[2], parts[3], parts[4]
	digits := strings.TrimLeft(whole+fraction, "0")
	if digits == "" {
		return "0", whole+fraction != ""
	}
	significant := strings.TrimRight(digits, "0")
	exponent := digitsOrZero(power) - len(fraction) + len(digits) - len(significant)
	return sign + significant + "e" + strconv.Itoa(exponent), true
}

func normalizeUUID(text string) (string, bool) {
	if strings.HasPrefix(text, "{") && strings.HasSuffix(text, "}") {
		text = text[1 : len(text)-1]
	}
	bytes, err := hex.DecodeString(strings.ReplaceAll(text, "-", ""))
	return hex.EncodeToString(bytes), err == nil && len(bytes) == 16 && text[0] != '-'
}

func normalizeBytea(text string) (string, bool) {
	digits, isHex := strings.CutPrefix(text, `\x`)
	_, err := hex.DecodeString(digits)
	return strings.ToLower(digits), isHex && err == nil
}

// digitsOrZero reads a pattern's optional group.
func digitsOrZero(digits string) int {
	number, _ := strconv.Atoi(digits)
	return number
}

func clock(hours, minutes, seconds string) time.Duration {
	return time.Duration((digitsOrZero(hours)*60+digitsOrZero(minutes))*60+digitsOrZero(seconds)) * time.Second
}

func parseTime(text string) (time.Duration, bool) {
	parts := timePattern.FindStringSubmatch(text)
	if parts == nil {
		return 0, false
	}
	micros := digitsOrZero((parts[4] + "000000")[:6])
	sinceMidnight := clock(parts[1], parts[2], parts[3]) + time.Duration(micros)*time.Microsecond
	return sinceMidnight, sinceMidnight <= 24*time.Hour
}

func parseOffset(text string) (time.Duration, bool) {
	parts := offsetPattern.FindStringSubmatch(text)
	if parts == nil {
		return 0, text == "" || text == "Z" || text == "z"
	}
	offset := clock(parts[2], parts[3], parts[4])
	if parts[1] == "-" {
		offset = -offset
	}
	return offset, true
}

func normalizeTime(text string) (string, bool) {
	sinceMidnight, isTime := parseTime(text)
	return sinceMidnight.String(), isTime
}

func normalizeDate(text string) (string, bool)        { return normalizeInstant(text, false, false) }
func normalizeTimestamp(text string) (string, bool)   { return normalizeInstant(text, true, false) }
func normalizeTimestamptz(text string) (string, bool) { return normalizeInstant(text, true, true) }

// normalizeInstant reads the years that time.Parse does not: those past 9999, and those BC.
// With no offset the time is in UTC, as it is for the nodes.
func normalizeInstant(text string, takesTime, takesOffset bool) (string, bool) {
	parts := timestampPattern.FindStringSubmatch(text)
	if parts == nil {
		return normalizeInfinity(text)
	}
	year, month, day := digitsOrZero(parts[1]), time.Month(digitsOrZero(parts[2])), digitsOrZero(parts[3])
	if year == 0 || (parts[4] != "" && !takesTime) || (parts[5] != "" && !takesOffset) {
		return "", false
	}
	if parts[6] != "" {
		year = 1 - year
	}
	midnight := time.Date(year, month, day, 0, 0, 0, 0, time.UTC)
	sinceMidnight, isTime := parseTime(cmp.Or(parts[4], "00:00"))
	offset, isOffset := parseOffset(parts[5])
	instant := midnight.Add(sinceMidnight - offset)
	// time.Date carries a day that the month lacks into another month.
	return fmt.Sprintf("%d.%09d", instant.Unix(), instant.Nanosecond()), isTime && isOffset && midnight.Month() == month
}
