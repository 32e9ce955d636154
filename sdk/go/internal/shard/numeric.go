package shard

import (
	"encoding/binary"
	"strings"

	"watchd/internal/sqltext"
)

// The first byte of a numeric.
const (
	classNegativeInfinity byte = iota + 1
	classNegative
	classZero
	classPositive
	classInfinity
	classNaN
)

const (
	// PostgreSQL's limits, which also bound the text that a few bytes can expand to.
	digitsBeforePointMax = 131_072
	digitsAfterPointMax  = 16_383

	exponentBytes   = 4
	exponentSignBit = 1 << 31
)

var classTexts = map[byte]string{classNegativeInfinity: "-Infinity", classZero: "0", classInfinity: "Infinity", classNaN: "NaN"}

func isInRange(digits, exponent int) bool {
	return exponent <= digitsBeforePointMax && digits-exponent <= digitsAfterPointMax
}

func invert(bytes []byte) {
	for i := range bytes {
		bytes[i] ^= 0xff
	}
}

func writeNumeric(key []byte, text string) ([]byte, bool) {
	number, isFinite := sqltext.ParseDecimal(text)
	switch {
	case sqltext.Infinity(text) < 0:
		return append(key, classNegativeInfinity), true
	case sqltext.Infinity(text) > 0:
		return append(key, classInfinity), true
	case !isFinite:
		return append(key, classNaN), strings.EqualFold(text, "nan")
	case number.Digits == "":
		return append(key, classZero), true
	}
	magnitude := binary.BigEndian.AppendUint32(nil, uint32(number.Exponent)^exponentSignBit)
	magnitude = append(append(magnitude, number.Digits...), 0)
	class := classPositive
	if number.IsNegative {
		class = classNegative
		invert(magnitude)
	}
	return append(append(key, class), magnitude...), isInRange(len(number.Digits), number.Exponent)
}

func readNumeric(key Key) (string, int) {
	if key == "" {
		return "", 0
	}
	class := key[0]
	if text, isWhole := classTexts[class]; isWhole {
		return text, 1
	}
	magnitude := []byte(key[1:])
	if len(magnitude) < exponentBytes || (class != classNegative && class != classPositive) {
		return "", 0
	}
	sign := ""
	if class == classNegative {
		sign = "-"
		invert(magnitude)
	}
	exponent := int(int32(binary.BigEndian.Uint32(magnitude) ^ exponentSignBit))
	digits, _, isWhole := strings.Cut(string(magnitude[exponentBytes:]), "\x00")
	if !isWhole || !isInRange(len(digits), exponent) {
		return "", 0
	}
	return sign + withPoint(digits, exponent), 1 + exponentBytes + len(digits) + 1
}

func withPoint(digits string, exponent int) string {
	switch {
	case exponent <= 0:
		return "0." + strings.Repeat("0", -exponent) + digits
	case exponent < len(digits):
		return digits[:exponent] + "." + digits[exponent:]
	}
	return digits + strings.Repeat("0", exponent-len(digits))
}
