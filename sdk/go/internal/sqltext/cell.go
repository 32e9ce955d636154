package sqltext

import "encoding/json"

// Cell gives one value of a row's JSON as the nodes take it back. NULL has none.
func Cell(cell json.RawMessage) (string, bool) {
	if len(cell) == 0 || cell[0] != '"' {
		return string(cell), len(cell) > 0 && string(cell) != "null"
	}
	var text string
	err := json.Unmarshal(cell, &text)
	return text, err == nil
}
