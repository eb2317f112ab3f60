package policy

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode"

	"github.com/goccy/go-yaml"
	"github.com/goccy/go-yaml/ast"
	"github.com/goccy/go-yaml/lexer"
	"github.com/goccy/go-yaml/parser"
	textunicode "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// MaxFileSize is the most bytes that a policy may have, as saved and with its aliases written out.
const MaxFileSize = 1 << 20

const cureForSize = "keep long address lists in files of their own, as {file: PATH}"

// readDocument turns a saved file into a tree whose aliases and merge keys are resolved.
func readDocument(saved []byte) (*node, error) {
	text, err := decodeText(saved)
	if err != nil {
		return nil, err
	}
	file, err := parser.Parse(lexer.Tokenize(text), 0, parser.AllowDuplicateMapKey())
	if err != nil {
		return nil, syntaxFault(err)
	}
	documents := slices.DeleteFunc(file.Docs, func(d *ast.DocumentNode) bool {
		return d.Body == nil || d.Body.Type() == ast.DirectiveType
	})
	switch len(documents) {
	case 0:
		return nil, fault("the policy is empty", `add rules, or write "rules: []" to run with none`)
	case 1:
		return anchors{}.resolve(documents[0].Body)
	}
	return nil, onLine(lineOf(documents[1].Body), fault("this is a second YAML document", `remove the "---" above it`))
}

func decodeText(saved []byte) (string, error) {
	if len(saved) > MaxFileSize {
		return "", fault("the policy is larger than "+formatSize(MaxFileSize), cureForSize)
	}
	decoded, _, err := transform.Bytes(textunicode.BOMOverride(textunicode.UTF8.NewDecoder()), saved)
	if err != nil {
		return "", fault("the policy is not text: "+err.Error(), "save it as UTF-8")
	}
	lines := strings.Split(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(decoded)), "\n")
	for i, line := range lines {
		lines[i] = strings.TrimRightFunc(line, unicode.IsSpace)
		if err := checkLine(lines[i]); err != nil {
			return "", onLine(i+1, err)
		}
	}
	return strings.Join(lines, "\n"), nil
}

// checkLine names the faults that an editor does not show.
func checkLine(line string) error {
	content := strings.TrimLeftFunc(line, unicode.IsSpace)
	indent := line[:len(line)-len(content)]
	switch {
	case strings.ContainsFunc(line, func(r rune) bool { return unicode.IsControl(r) && r != '\t' }):
		return fault("the line holds a control character", "save the policy as plain UTF-8 text")
	case strings.HasPrefix(content, "#"):
		return nil
	case strings.Contains(indent, "\t"):
		return fault("the line is indented with a tab", "indent with spaces")
	case strings.Trim(indent, " ") != "":
		return fault("the line is indented with a no-break or other special space", "indent with plain spaces")
	}
	return nil
}

func syntaxFault(err error) error {
	const cure = "check the indentation and the brackets, and put quotes around URLs, IPv6 addresses and globs"
	syntax, ok := errors.AsType[yaml.Error](err)
	if !ok || syntax.GetToken() == nil {
		return fault("this is not valid YAML", cure)
	}
	return onLine(syntax.GetToken().Position.Line, fault("this is not valid YAML: "+quote(syntax.GetMessage()), cure))
}

func lineOf(n ast.Node) int { return n.GetToken().Position.Line }

// anchors holds the nodes that an alias can stand for. An alias shares its node, so only the weight grows.
type anchors map[string]*node

func (a anchors) resolve(source ast.Node) (*node, error) {
	n, err := a.convert(source)
	if err == nil && n.weight > MaxFileSize {
		err = errExpansion()
	}
	return n, onLine(lineOf(source), err)
}

func errExpansion() error {
	return fault("the aliases expand to more than "+formatSize(MaxFileSize), "name shared addresses once, under groups")
}

func (a anchors) convert(source ast.Node) (*node, error) {
	switch source := source.(type) {
	case *ast.AnchorNode:
		n, err := a.resolve(source.Value)
		a[source.Name.GetToken().Value] = n
		return n, err
	case *ast.AliasNode:
		name := source.Value.GetToken().Value
		if n, ok := a[name]; ok {
			return n, nil
		}
		return nil, fault("no anchor is named "+quote(name), "define it above, or put quotes around a glob that starts with *")
	case *ast.TagNode:
		return nil, fault(`"!" starts a YAML tag, and a policy has neither tags nor negation`,
			"remove it; to make an exception, put a rule with \"action: pass\" first")
	case *ast.MappingKeyNode:
		return a.resolve(source.Value)
	case *ast.MappingNode:
		return a.mapping(source)
	case *ast.SequenceNode:
		return a.sequence(source)
	case *ast.NullNode:
		return &node{kind: nothing, line: lineOf(source), weight: 1}, nil
	case *ast.LiteralNode:
		return newScalar(lineOf(source), source.Value.Value), nil
	}
	// The text as typed: YAML's own reading would make 010 eight.
	return newScalar(lineOf(source), source.GetToken().Value), nil
}

func (a anchors) sequence(source *ast.SequenceNode) (*node, error) {
	n := &node{kind: sequence, line: lineOf(source), weight: 1}
	for _, value := range source.Values {
		item, err := a.resolve(value)
		if err != nil {
			return nil, err
		}
		if n.weight += item.weight; n.weight > MaxFileSize {
			return nil, errExpansion()
		}
		n.items = append(n.items, item)
	}
	return n, nil
}

func (a anchors) mapping(source *ast.MappingNode) (*node, error) {
	n := &node{kind: mapping, line: lineOf(source), weight: 1}
	var merged []*node
	lines := map[string]int{}
	for _, pair := range source.Values {
		key, err := a.resolve(pair.Key)
		if err != nil {
			return nil, err
		}
		value, err := a.resolve(pair.Value)
		if err != nil {
			return nil, err
		}
		if n.weight += key.weight + value.weight; n.weight > MaxFileSize {
			return nil, errExpansion()
		}
		if pair.Key.IsMergeKey() {
			merged = append(merged, value.list()...)
			continue
		}
		if first, ok := lines[strings.ToLower(key.text)]; ok {
			return nil, key.fault(fmt.Sprintf("%s is already set on line %d", quote(key.text), first),
				`keep one of the two, or start a new list item with "-"`)
		}
		lines[strings.ToLower(key.text)] = key.line
		n.entries = append(n.entries, entry{key, value})
	}
	return n, n.merge(merged, lines)
}

// merge adds the entries whose keys are not yet taken, so that the mapping's own win, and then the earliest.
func (n *node) merge(others []*node, taken map[string]int) error {
	for _, other := range others {
		if other.kind != mapping {
			return fault(`"<<" can only merge keys and values`, "give it the alias of a mapping")
		}
		for _, e := range other.entries {
			if key := strings.ToLower(e.key.text); taken[key] == 0 {
				taken[key] = e.key.line
				n.entries = append(n.entries, e)
			}
		}
	}
	return nil
}
