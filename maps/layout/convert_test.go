package layout_test

import (
	"bytes"
	"testing"

	"github.com/cilium/ebpf/btf"

	"github.com/xdplimit/xdplimit/maps/layout"
)

var (
	u8  = &btf.Int{Name: "u8", Size: 1}
	u16 = &btf.Int{Name: "u16", Size: 2}
)

func array(element btf.Type, n uint32) btf.Type {
	return &btf.Array{Index: u8, Type: element, Nelems: n}
}

func member(name string, typ btf.Type, offset btf.Bits) btf.Member {
	return btf.Member{Name: name, Type: typ, Offset: 8 * offset}
}

func record(size uint32, members ...btf.Member) *btf.Struct {
	return &btf.Struct{Name: "record", Size: size, Members: members}
}

func describe(t *testing.T, typ btf.Type) (layout.Layout, error) {
	t.Helper()
	builder, err := btf.NewBuilder([]btf.Type{typ}, nil)
	if err != nil {
		t.Fatal(err)
	}
	spec, err := builder.Spec()
	if err != nil {
		t.Fatal(err)
	}
	return layout.Describe(spec, typ.TypeName())
}

func mustDescribe(t *testing.T, typ btf.Type) layout.Layout {
	t.Helper()
	described, err := describe(t, typ)
	if err != nil {
		t.Fatal(err)
	}
	return described
}

func TestMembersFollowTheirNames(t *testing.T) {
	from := mustDescribe(t, record(6, member("a", u8, 0), member("b", u16, 1), member("list", array(u8, 3), 3)))
	for name, c := range map[string]struct {
		to   *btf.Struct
		want []byte
	}{
		"reordered": {record(3, member("b", u16, 0), member("a", u8, 2)), []byte{2, 3, 1}},
		"added":     {record(4, member("a", u8, 0), member("new", u8, 1), member("b", u16, 2)), []byte{1, 0, 2, 3}},
		"resized":   {record(3, member("a", u16, 0), member("b", u8, 2)), []byte{1, 0, 2}},
		"shorter":   {record(2, member("list", array(u8, 2), 0)), []byte{4, 5}},
		"wider":     {record(8, member("list", array(u16, 4), 0)), []byte{4, 0, 5, 0, 6, 0, 0, 0}},
		"unlike":    {record(3, member("a", array(u8, 2), 0), member("list", u8, 2)), []byte{0, 0, 0}},
	} {
		to := mustDescribe(t, c.to)
		got := bytes.Repeat([]byte{0xff}, len(c.want))
		layout.Convert(from.Structs["record"], to.Structs["record"]).Apply(got, []byte{1, 2, 3, 4, 5, 6})
		if !bytes.Equal(got, c.want) || from.Digest() == to.Digest() {
			t.Errorf("%s: got %v, want %v; the digests are %s and %s", name, got, c.want, from.Digest(), to.Digest())
		}
	}
}

func TestWhatCannotBeConvertedIsRefused(t *testing.T) {
	for _, m := range []btf.Member{{Name: "bits", Type: u8, BitfieldSize: 3}, {Type: u8}} {
		if _, err := describe(t, record(1, m)); err == nil {
			t.Errorf("%+v was described", m)
		}
	}
}

func TestLayoutsAgreeOnTheConstantsThatBothHave(t *testing.T) {
	enum := func(values ...btf.EnumValue) layout.Layout {
		return mustDescribe(t, &btf.Enum{Name: "constants", Size: 4, Values: values})
	}
	one, other := btf.EnumValue{Name: "A", Value: 1}, btf.EnumValue{Name: "A", Value: 2}
	if !enum(one).Agrees(enum(one, btf.EnumValue{Name: "B"})) || !enum(one).Agrees(enum(other), "A") {
		t.Error("an added constant, or an excepted one, counts as a difference")
	}
	if enum(one).Agrees(enum(other)) {
		t.Error("a changed constant counts as none")
	}
}
