package watchd

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"reflect"
	"slices"
	"strings"
)

// strictColumns lists the columns that must not be null for a row to fit T. It fails if a field has no
// column. In both cases encoding/json would leave a zero value, which would pass for the source's.
func strictColumns[T any](columns []Column) (strict []string, err error) {
	rowType := reflect.TypeFor[T]()
	for rowType.Kind() == reflect.Pointer {
		rowType = rowType.Elem()
	}
	if rowType.Kind() != reflect.Struct || reflect.PointerTo(rowType).Implements(reflect.TypeFor[json.Unmarshaler]()) {
		return nil, nil
	}
	for _, field := range reflect.VisibleFields(rowType) {
		name, options, _ := strings.Cut(field.Tag.Get("json"), ",")
		if !field.IsExported() || name == "-" || (field.Anonymous && name == "") || strings.Contains(options, "omit") {
			continue
		}
		name = cmp.Or(name, field.Name)
		at := slices.IndexFunc(columns, func(column Column) bool { return strings.EqualFold(column.Name, name) })
		if at < 0 {
			return nil, fmt.Errorf("there is no column %q for field %s of %v", name, field.Name, rowType)
		}
		if !slices.Contains([]reflect.Kind{reflect.Pointer, reflect.Slice, reflect.Map, reflect.Interface}, field.Type.Kind()) {
			strict = append(strict, columns[at].Name)
		}
	}
	return strict, nil
}

func decode[T any](row json.RawMessage, strict []string) (value T, err error) {
	if len(strict) > 0 && bytes.Contains(row, []byte("null")) {
		var values map[string]json.RawMessage
		if err := json.Unmarshal(row, &values); err != nil {
			return value, err
		}
		for _, column := range strict {
			if string(values[column]) == "null" {
				return value, fmt.Errorf("column %q is null: make its field a pointer", column)
			}
		}
	}
	err = json.Unmarshal(row, &value)
	return value, err
}
