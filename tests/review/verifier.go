// Checks an exported record with golang.org/x/mod, and with none of Casemate's code.
//
// Usage: verifier DIRECTORY COLLECTOR-KEY
package main

import (
	"crypto/ed25519"
	"encoding/base64"
	"encoding/binary"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/mod/sumdb/note"
	"golang.org/x/mod/sumdb/tlog"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func read(name string) string {
	return string(must(os.ReadFile(filepath.Join(os.Args[1], name))))
}

// The package has no verifier for C2SP's cosignatures.
type witness struct {
	name string
	id   uint32
	key  []byte
}

func (w witness) Name() string    { return w.name }
func (w witness) KeyHash() uint32 { return w.id }
func (w witness) Verify(text, signature []byte) bool {
	message := fmt.Sprintf("cosignature/v1\ntime %d\n%s", binary.BigEndian.Uint64(signature), text)
	return w.key[0] == 4 && ed25519.Verify(w.key[1:], []byte(message), signature[8:])
}

func main() {
	runner := must(note.NewVerifier(strings.TrimSpace(read("key.pub"))))
	text := must(note.Open([]byte(read("checkpoint")), note.VerifierList(runner))).Text

	parts := strings.SplitN(os.Args[2], "+", 3)
	id, key := must(strconv.ParseUint(parts[1], 16, 32)), must(base64.StdEncoding.DecodeString(parts[2]))
	both := note.VerifierList(runner, witness{parts[0], uint32(id), key})
	if cosigned := must(note.Open([]byte(read("witnessed")), both)); len(cosigned.Sigs) != 2 || cosigned.Text != text {
		log.Fatal("the checkpoint is not cosigned")
	}

	var stored []tlog.Hash
	hashes := tlog.HashReaderFunc(func(indexes []int64) (found []tlog.Hash, _ error) {
		for _, index := range indexes {
			found = append(found, stored[index])
		}
		return found, nil
	})
	events := strings.Split(strings.TrimSuffix(read("events.jsonl"), "\n"), "\n")
	for number, event := range events {
		stored = append(stored, must(tlog.StoredHashes(int64(number), []byte(event), hashes))...)
	}
	root := must(tlog.TreeHash(int64(len(events)), hashes))
	if lines := strings.Split(text, "\n"); lines[1] != fmt.Sprint(len(events)) || lines[2] != root.String() {
		log.Fatal("the events do not give the signed root")
	}
	fmt.Println(len(events), "events")
}
