package hop

import (
	"net/http"
	"net/http/httptest"
	"net/url"
	"testing"
)

func TestCredentialsTravelInTheClearOnlyToLoopback(t *testing.T) {
	for _, story := range []struct {
		owner, query, header string
		isExposed            bool
	}{
		{"member.invalid:80", "", "Authorization", true},
		{"member.invalid:80", "", "X-Api-Key", true},
		{"member.invalid:80", "a=1&access_%74oken=2", "Accept", true},
		{"member.invalid:80", "", "Kubectl-Session", false},
		{"member.invalid:80", "author=token", "Accept", false},
		{"127.0.0.1:80", "", "Cookie", false},
		{"[::1]:80", "", "Cookie", false},
	} {
		target, err := Target(story.owner, &url.URL{RawQuery: story.query}, false)
		if err != nil || WouldExpose(target, http.Header{story.header: {"x"}}) != story.isExposed {
			t.Errorf("%+v does not hold: %v", story, err)
		}
	}
}

func TestAnOwnerIsOnlyAHostAndAPort(t *testing.T) {
	for _, owner := range []string{"name", "name:80/path", "user@name:80"} {
		if target, err := Target(owner, &url.URL{}, false); err == nil {
			t.Errorf("%s became %v", owner, target)
		}
	}
}

func TestAMisdirectedResponseLeavesNoTrace(t *testing.T) {
	response := httptest.NewRecorder()
	for _, status := range []int{http.StatusMisdirectedRequest, http.StatusTeapot} {
		handler := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Add("Attempt", "1")
			http.Error(w, "body", status)
		})
		if ServeUnlessMisdirected(handler, response, nil) != (status == http.StatusMisdirectedRequest) {
			t.Errorf("%d was taken for another", status)
		}
	}
	if response.Code != http.StatusTeapot || len(response.Header()["Attempt"]) != 1 || response.Body.String() != "body\n" {
		t.Errorf("the response is %+v", response)
	}
}
