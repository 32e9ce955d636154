package hop

import (
	"maps"
	"net/http"
)

// ServeUnlessMisdirected reports whether handler answered 421. If so, nothing has been written to w.
func ServeUnlessMisdirected(handler http.Handler, w http.ResponseWriter, r *http.Request) bool {
	held := &heldResponse{real: w, header: w.Header().Clone()}
	handler.ServeHTTP(held, r)
	// A handler that writes nothing may still have set headers.
	if held.status == 0 {
		held.passHeader()
	}
	return held.isMisdirected()
}

// heldResponse keeps the headers back until the status is known.
type heldResponse struct {
	real   http.ResponseWriter
	header http.Header
	// status is the first that was written, or zero.
	status int
}

func (h *heldResponse) isMisdirected() bool { return h.status == http.StatusMisdirectedRequest }

func (h *heldResponse) passHeader() {
	clear(h.real.Header())
	maps.Copy(h.real.Header(), h.header)
	h.header = h.real.Header()
}

func (h *heldResponse) Header() http.Header { return h.header }

func (h *heldResponse) WriteHeader(status int) {
	if h.status == 0 {
		if h.status = status; !h.isMisdirected() {
			h.passHeader()
		}
	}
	if !h.isMisdirected() {
		h.real.WriteHeader(status)
	}
}

// begin leaves the status to the real writer, which makes it 200.
func (h *heldResponse) begin() {
	if h.status == 0 {
		h.status = http.StatusOK
		h.passHeader()
	}
}

func (h *heldResponse) Write(bytes []byte) (int, error) {
	if h.begin(); h.isMisdirected() {
		return len(bytes), nil
	}
	return h.real.Write(bytes)
}

// Flush implements [http.Flusher].
func (h *heldResponse) Flush() {
	if h.begin(); !h.isMisdirected() {
		_ = http.NewResponseController(h.real).Flush()
	}
}

// Unwrap is for [http.ResponseController].
func (h *heldResponse) Unwrap() http.ResponseWriter { return h.real }
