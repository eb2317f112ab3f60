package fleet

import (
	"net/netip"
	"testing"
	"time"
)

func TestARecordKeepsItsOffender(t *testing.T) {
	sent := record{
		FleetBanID: recordID{Prefix: netip.MustParsePrefix("240.0.1.0/24"), Automatic: true, Owner: "web"},
		Offender:   netip.MustParseAddr("240.0.1.7"), Start: time.Unix(1, 0),
	}
	if got, err := decode(encode(sent)); err != nil || got.Offender != sent.Offender {
		t.Fatalf("got %+v, %v", got, err)
	}
}
