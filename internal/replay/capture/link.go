package capture

import (
	"encoding/binary"
	"fmt"

	"github.com/gopacket/gopacket/layers"
	"golang.org/x/sys/unix"
)

const (
	macsLength     = 12
	ethernetLength = 14
	groupBit       = 1 // of a MAC address's first byte

	// Some systems write their own number for raw IP.
	linkTypeRawLinux, linkTypeRawOpenBSD layers.LinkType = 12, 14
)

// A cookedLayout says where the header of `tcpdump -i any` has its fields.
type cookedLayout struct{ length, protocol, packetType int }

var (
	cookedV1 = cookedLayout{length: 16, protocol: 14, packetType: 1}
	cookedV2 = cookedLayout{length: 20, protocol: 0, packetType: 10}
)

// toEthernet gives a record an Ethernet header in place of its own, which it returns apart from the rest.
func (r *record) toEthernet() (header [ethernetLength]byte, err error) {
	switch r.link {
	case layers.LinkTypeEthernet:
		copy(header[:], r.strip(ethernetLength))
	case layers.LinkTypeLinuxSLL:
		header = r.stripCooked(cookedV1)
	case layers.LinkTypeLinuxSLL2:
		header = r.stripCooked(cookedV2)
	case layers.LinkTypeNull, layers.LinkTypeLoop:
		r.strip(4) // an address family, whose numbers differ between systems
		fallthrough
	case layers.LinkTypeRaw, linkTypeRawLinux, linkTypeRawOpenBSD, layers.LinkTypeIPv4, layers.LinkTypeIPv6:
		ethertype := uint16(unix.ETH_P_IP)
		if len(r.data) > 0 && r.data[0]>>4 == 6 {
			ethertype = unix.ETH_P_IPV6
		}
		binary.BigEndian.PutUint16(header[macsLength:], ethertype)
	default:
		return header, fmt.Errorf(
			"link type %d is not Ethernet, Linux cooked or raw IP: capture on another interface, or with `-i any`", r.link)
	}
	r.length += ethernetLength
	return header, nil
}

// strip takes a header off the record, and returns as much of it as was captured.
func (r *record) strip(length int) []byte {
	header := r.data[:min(length, len(r.data))]
	r.data, r.length = r.data[len(header):], max(r.length-length, 0)
	return header
}

func (r *record) stripCooked(layout cookedLayout) (header [ethernetLength]byte) {
	cooked := r.strip(layout.length)
	if len(cooked) < layout.length {
		return header
	}
	copy(header[macsLength:], cooked[layout.protocol:])
	r.direction = inbound
	switch cooked[layout.packetType] {
	case unix.PACKET_OUTGOING:
		r.direction = outbound
	case unix.PACKET_BROADCAST, unix.PACKET_MULTICAST:
		header[0] = groupBit
	}
	return header
}
