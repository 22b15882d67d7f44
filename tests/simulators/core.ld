/* The addresses suit QEMU's board. Unicorn needs no vectors, and calls the entry itself. */
SECTIONS {
    .vectors 0 : { KEEP(*(.vectors)) }
    .text 0x60000000 : { *(.text .text.*) *(.rodata .rodata.* .srodata*) }
    .bss 0x70000000 : { *(.bss .bss.* .sbss* COMMON) }
    /DISCARD/ : { *(.ARM.exidx*) *(.ARM.extab*) *(.eh_frame*) }
}
