// usage: dial OWN_NAME PEER_NAME. In each turn both nodes listen anew, and dial each other by name.
package main

import (
	"fmt"
	"log"
	"net"
	"os"
	"time"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func waitFor(name string) []byte {
	for {
		if text, err := os.ReadFile(name); err == nil {
			return text
		}
		time.Sleep(50 * time.Millisecond)
	}
}

func publish(name, text string) {
	must(0, os.WriteFile(name+".new", []byte(text), 0o644))
	must(0, os.Rename(name+".new", name))
}

func main() {
	own, peer := os.Args[1], os.Args[2]
	address := must(net.LookupHost(own))[0]
	var open []net.Conn
	var heard []string
	for turn := 0; turn < 3; turn++ {
		waitFor(fmt.Sprint("go.", turn))
		listener := must(net.Listen("tcp", net.JoinHostPort(address, "0")))
		publish(fmt.Sprint(own, ".port.", turn), fmt.Sprint(listener.Addr().(*net.TCPAddr).Port))
		port := string(waitFor(fmt.Sprint(peer, ".port.", turn)))
		out := must(net.Dial("tcp", net.JoinHostPort(peer, port)))
		must(fmt.Fprintf(out, "%s/%d\n", own, turn))
		in := must(listener.Accept())
		var word string
		must(fmt.Fscanln(in, &word))
		heard = append(heard, fmt.Sprint(word, "@", in.RemoteAddr().(*net.TCPAddr).IP))
		open = append(open, in, out)
		publish(fmt.Sprint(own, ".heard.", turn), "")
		waitFor(fmt.Sprint(peer, ".heard.", turn))
		must(0, os.WriteFile(fmt.Sprint("done.", turn), nil, 0o644))
	}
	waitFor("end")
	for _, connection := range open {
		must(0, connection.Close())
	}
	fmt.Println(own, "heard", heard)
}
