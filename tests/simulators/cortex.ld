/* The model alone: the simulator calls its entry itself. */
SECTIONS {
    .text 0 : { *(.text .text.*) *(.rodata .rodata.*) }
    .bss 0x20000000 : { *(.bss .bss.* COMMON) }
    /DISCARD/ : { *(.ARM.exidx*) *(.ARM.extab*) }
}
