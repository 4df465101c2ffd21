# Drives QEMU's edu device with no driver (docs/specs/edu.rst in QEMU).
set -e
cd /sys/bus/pci/devices

# The address of BAR $2 of the device $1.
bar() { sed -n "$(($2 + 1))s/ .*//p" "$1/resource"; }
# Writes the bytes $3 at $2 of the configuration of the device $1.
configure() { printf "$3" | dd of="$1/config" bs=1 seek=$(($2)) conv=notrunc 2>/dev/null; }

edu=$(dirname "$(grep -l 0x11e8 ./*/device)")
registers=$(bar "$edu" 0)
# The device's own buffer, and RAM that the guest's kernel leaves alone.
buffer=0x40000
spare=0xc0000
configure "$edu" 4 '\006'

# Copies 4 bytes from $1 to $2. The command $3 is 1 to read memory and 3 to write it.
dma() {
    devmem $((registers + 0x80)) 64 $(($1))
    devmem $((registers + 0x88)) 64 $(($2))
    devmem $((registers + 0x90)) 64 4
    devmem $((registers + 0x98)) 32 "$3"
    while [ $(($(devmem $((registers + 0x98)) 32) & 1)) = 1 ]; do :; done
}

devmem $spare 32 0xc0ffee42
dma $spare $buffer 1
