// Describe-bpf prints what a BPF object loads into the kernel: its instructions, maps and variables.
//
// It leaves out file names, line numbers and the declarations of the kernel's types. Those change with the checkout's
// path and the release of the system's headers, so two builds of one program differ in bytes but not in this text.
package main

import (
	"fmt"
	"log"
	"maps"
	"os"
	"slices"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/btf"
)

func main() {
	log.SetFlags(0)
	if len(os.Args) != 2 {
		log.Fatal("usage: describe-bpf OBJECT")
	}
	spec, err := ebpf.LoadCollectionSpec(os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	for _, name := range slices.Sorted(maps.Keys(spec.Maps)) {
		describeMap(spec.Maps[name])
	}
	for _, name := range slices.Sorted(maps.Keys(spec.Variables)) {
		v := spec.Variables[name]
		fmt.Printf("variable %s in %s at %d: %x\n", name, v.SectionName, v.Offset, v.Value)
	}
	for _, name := range slices.Sorted(maps.Keys(spec.Programs)) {
		describeProgram(spec.Programs[name])
	}
}

func describeMap(m *ebpf.MapSpec) {
	fmt.Printf("map %s: %v, extra %d, %v, contents %v\n", m.Name, m, m.MapExtra, m.Pinning, m.Contents)
	if m.InnerMap != nil {
		describeMap(m.InnerMap)
	}
}

func describeProgram(p *ebpf.ProgramSpec) {
	fmt.Printf("program %s in %s, licence %q\n", p.Name, p.SectionName, p.License)
	for _, ins := range p.Instructions {
		if function := btf.FuncMetadata(&ins); function != nil {
			fmt.Printf("%s function %s\n", function.Linkage, function.Name)
		}
		fmt.Printf("\t%v %d %d %d %d %s\n", ins.OpCode, ins.Dst, ins.Src, ins.Offset, ins.Constant, ins.Reference())
	}
}
