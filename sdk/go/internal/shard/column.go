package shard

import (
	"encoding/binary"
	"encoding/hex"
	"math"
	"strconv"
	"strings"

	"watchd/internal/sqltext"
)

// encoding is how one kind of column is written into a key.
type encoding struct {
	// write appends a value to key, and reports whether text was one.
	write func(key []byte, text string) ([]byte, bool)
	// read gives the value at the start of key. Its length is zero if there is none.
	read     func(key Key) (text string, length int)
	expected string
}

var encodings = [...]encoding{
	Text:        {writeText, readEscaped, sqltext.ExpectedText},
	Bool:        {writeBool, readBool, sqltext.ExpectedBool},
	Integer:     asInteger(parseInteger, formatInteger, sqltext.ExpectedInteger),
	Float:       {writeFloat, readEscaped, "a number as PostgreSQL prints it, such as 1.5 or 1e+20"},
	Numeric:     {writeNumeric, readNumeric, sqltext.ExpectedNumber},
	PaddedText:  {writePadded, readEscaped, sqltext.ExpectedText},
	Bytea:       {writeBytea, readBytea, sqltext.ExpectedBytea},
	UUID:        {writeUUID, readUUID, sqltext.ExpectedUUID},
	Date:        asInteger(dates.parse, dates.format, sqltext.ExpectedDate),
	Time:        asInteger(parseTime, formatTime, sqltext.ExpectedTime),
	Timestamp:   asInteger(timestamps.parse, timestamps.format, sqltext.ExpectedTimestamp),
	Timestamptz: asInteger(zonedTimestamps.parse, zonedTimestamps.format, sqltext.ExpectedTimestamptz),
	JSON:        {writeText, readEscaped, sqltext.ExpectedText},
}

const signBit = 1 << 63

func asInteger(parse func(string) (int64, bool), format func(int64) string, expected string) encoding {
	write := func(key []byte, text string) ([]byte, bool) {
		number, isValue := parse(text)
		return binary.BigEndian.AppendUint64(key, uint64(number)^signBit), isValue
	}
	read := func(key Key) (string, int) {
		if len(key) < 8 {
			return "", 0
		}
		return format(int64(binary.BigEndian.Uint64([]byte(key[:8])) ^ signBit)), 8
	}
	return encoding{write, read, expected}
}

func parseInteger(text string) (int64, bool) {
	number, err := strconv.ParseInt(text, 10, 64)
	return number, err == nil
}

func formatInteger(number int64) string { return strconv.FormatInt(number, 10) }

func writeBool(key []byte, text string) ([]byte, bool) {
	value, isBool := sqltext.Bool(text)
	if value {
		return append(key, 1), isBool
	}
	return append(key, 0), isBool
}

func readBool(key Key) (string, int) {
	if key == "" || key[0] > 1 {
		return "", 0
	}
	return []string{"f", "t"}[key[0]], 1
}

func writeUUID(key []byte, text string) ([]byte, bool) {
	bytes, isUUID := sqltext.UUID(text)
	return append(key, bytes...), isUUID
}

func readUUID(key Key) (string, int) {
	if len(key) < 16 {
		return "", 0
	}
	digits := hex.EncodeToString([]byte(key[:16]))
	return strings.Join([]string{digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:]}, "-"), 16
}

// The end of a string sorts below every byte, so a string sorts before its extensions.
const (
	escapedZero = "\x00\xff"
	stringEnd   = "\x00\x01"
)

func writeEscaped(key []byte, bytes string) []byte {
	return append(append(key, strings.ReplaceAll(bytes, "\x00", escapedZero)...), stringEnd...)
}

func readEscaped(key Key) (string, int) {
	escaped, _, isWhole := strings.Cut(string(key), stringEnd)
	if !isWhole {
		return "", 0
	}
	return strings.ReplaceAll(escaped, escapedZero, "\x00"), len(escaped) + len(stringEnd)
}

func writeText(key []byte, text string) ([]byte, bool) {
	return writeEscaped(key, text), sqltext.IsText(text)
}

func writePadded(key []byte, text string) ([]byte, bool) {
	return writeText(key, strings.TrimRight(text, " "))
}

func writeBytea(key []byte, text string) ([]byte, bool) {
	bytes, isBytea := sqltext.Bytea(text)
	return writeEscaped(key, string(bytes)), isBytea
}

func readBytea(key Key) (string, int) {
	bytes, length := readEscaped(key)
	return `\x` + hex.EncodeToString([]byte(bytes)), length
}

// writeFloat keys a float by its text, after making one of the spellings that other members make one.
func writeFloat(key []byte, text string) ([]byte, bool) {
	number, err := strconv.ParseFloat(text, 64)
	switch {
	case err != nil || strings.ContainsAny(text, "xX_"):
		return key, false
	case number == 0:
		text = "0"
	case math.IsNaN(number):
		text = "NaN"
	case math.IsInf(number, 1):
		text = "Infinity"
	case math.IsInf(number, -1):
		text = "-Infinity"
	case strings.Contains(text, ".") && !strings.ContainsAny(text, "eE"):
		text = strings.TrimSuffix(strings.TrimRight(text, "0"), ".")
	}
	return writeText(key, text)
}
