package shard

import (
	"fmt"
	"math"
	"time"

	"watchd/internal/sqltext"
)

const (
	// epochSeconds is 2000-01-01 in Unix time, from which PostgreSQL counts.
	epochSeconds    = 946_684_800
	secondsPerDay   = 86_400
	microsPerSecond = 1_000_000
	timeLayout      = "15:04:05.999999"

	// PostgreSQL's ranges, in days from its epoch. The ends are exclusive.
	firstDay        = -2_451_545
	datesEndDay     = 2_145_031_949
	timestampEndDay = 106_751_983
)

// calendar is a kind that counts days or microseconds, with the ends of int64 for the infinities.
type calendar struct {
	read func(string) (time.Time, bool)
	// clockLayout follows the date. With none, it counts days.
	clockLayout string
	zone        string
	endDay      int64
}

var (
	dates           = calendar{sqltext.Date, "", "", datesEndDay}
	timestamps      = calendar{sqltext.Timestamp, " " + timeLayout, "", timestampEndDay}
	zonedTimestamps = calendar{sqltext.Timestamptz, " " + timeLayout, "+00", timestampEndDay}
)

func (c calendar) parse(text string) (int64, bool) {
	switch sqltext.Infinity(text) {
	case 1:
		return math.MaxInt64, true
	case -1:
		return math.MinInt64, true
	}
	instant, isValue := c.read(text)
	seconds := instant.Unix() - epochSeconds
	isValue = isValue && firstDay*secondsPerDay <= seconds && seconds < c.endDay*secondsPerDay
	if c.clockLayout == "" {
		return seconds / secondsPerDay, isValue
	}
	return seconds*microsPerSecond + int64(instant.Nanosecond()/1000), isValue
}

func (c calendar) format(count int64) string {
	var instant time.Time
	switch {
	case count == math.MaxInt64:
		return "infinity"
	case count == math.MinInt64:
		return "-infinity"
	case c.clockLayout == "":
		instant = time.Unix(epochSeconds+count*secondsPerDay, 0).UTC()
	default:
		instant = time.Unix(epochSeconds+count/microsPerSecond, count%microsPerSecond*1000).UTC()
	}
	year := instant.Year()
	era := ""
	if year < 1 {
		year, era = 1-year, " BC"
	}
	return fmt.Sprintf("%04d%s%s%s", year, instant.Format("-01-02"+c.clockLayout), c.zone, era)
}

func parseTime(text string) (int64, bool) {
	sinceMidnight, isTime := sqltext.Time(text)
	return sinceMidnight.Microseconds(), isTime
}

func formatTime(micros int64) string {
	if micros == secondsPerDay*microsPerSecond {
		return "24:00:00"
	}
	return time.UnixMicro(micros).UTC().Format(timeLayout)
}
