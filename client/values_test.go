package client

import (
	"encoding/json"
	"testing"
	"time"
)

func TestAddressText(t *testing.T) {
	for text, want := range map[string]string{
		"192.0.2.7":             "192.0.2.7",
		"192.0.2.7/32":          "192.0.2.7",
		"192.0.2.7/24":          "192.0.2.0/24",
		"2001:DB8::1":           "2001:db8::1",
		"fe80::1%eth0":          "fe80::1",
		"::ffff:192.0.2.7":      "192.0.2.7",
		"::ffff:192.0.2.77/120": "192.0.2.0/24",
	} {
		var address Address
		if err := address.UnmarshalText([]byte(text)); err != nil || address.String() != want {
			t.Errorf("%s reads as %s, %v; want %s", text, address, err, want)
		}
	}
	for _, text := range []string{"", "192.0.2", "192.0.2.0/33", "192.0.2.010", "example.com", "/24"} {
		if err := new(Address).UnmarshalText([]byte(text)); err == nil {
			t.Errorf("%q was taken for an address", text)
		}
	}
}

func TestDurationJSON(t *testing.T) {
	var d Duration
	if err := json.Unmarshal([]byte(`"90m"`), &d); err != nil || d != Duration(90*time.Minute) {
		t.Fatalf("got %s, %v", d, err)
	}
	if text, err := json.Marshal(d); err != nil || string(text) != `"1h30m0s"` {
		t.Errorf("got %s, %v", text, err)
	}
	for _, text := range []string{`"-1s"`, `"soon"`, `60`} {
		if err := json.Unmarshal([]byte(text), &d); err == nil {
			t.Errorf("%s was taken for a time", text)
		}
	}
}
