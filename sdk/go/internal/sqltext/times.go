package sqltext

import (
	"cmp"
	"regexp"
	"time"
)

var (
	// Digits past the microsecond would have to be rounded, which could name another row.
	timePattern      = regexp.MustCompile(`^(\d\d?):([0-5]\d)(?::([0-5]\d)(?:\.(\d{1,6})0*)?)?$`)
	offsetPattern    = regexp.MustCompile(`^([-+])(0?\d|1[0-5])(?::?([0-5]\d)(?::([0-5]\d))?)?$`)
	timestampPattern = regexp.MustCompile(`^(\d{4,7})-(\d\d?)-(\d\d?)(?:[ Tt]([\d:.]+) *([Zz]|[-+][\d:]+)?)?( BC)?$`)
)

func clock(hours, minutes, seconds string) time.Duration {
	return time.Duration((digitsOrZero(hours)*60+digitsOrZero(minutes))*60+digitsOrZero(seconds)) * time.Second
}

// Time reads a time of day, as the time since midnight.
func Time(text string) (time.Duration, bool) {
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

// Date reads a finite date, as its midnight in UTC.
func Date(text string) (time.Time, bool) { return parseInstant(text, false, false) }

// Timestamp reads a finite timestamp that has no time zone, as if it were in UTC.
func Timestamp(text string) (time.Time, bool) { return parseInstant(text, true, false) }

// Timestamptz reads a finite timestamp. With no offset it is in UTC, as it is for the nodes.
func Timestamptz(text string) (time.Time, bool) { return parseInstant(text, true, true) }

// parseInstant reads the years that time.Parse does not: those past 9999, and those BC.
func parseInstant(text string, takesTime, takesOffset bool) (time.Time, bool) {
	parts := timestampPattern.FindStringSubmatch(text)
	if parts == nil {
		return time.Time{}, false
	}
	year, month, day := digitsOrZero(parts[1]), time.Month(digitsOrZero(parts[2])), digitsOrZero(parts[3])
	if year == 0 || (parts[4] != "" && !takesTime) || (parts[5] != "" && !takesOffset) {
		return time.Time{}, false
	}
	if parts[6] != "" {
		year = 1 - year
	}
	midnight := time.Date(year, month, day, 0, 0, 0, 0, time.UTC)
	sinceMidnight, isTime := Time(cmp.Or(parts[4], "00:00"))
	offset, isOffset := parseOffset(parts[5])
	// time.Date carries a day that the month lacks into another month.
	return midnight.Add(sinceMidnight - offset), isTime && isOffset && midnight.Month() == month
}
