/* The model alone: the simulator calls model_run itself. */
SECTIONS {
    .text 0 : { *(.text .text.*) *(.rodata .rodata.*) }
    .bss 0x20000000 : { *(.bss .bss.* COMMON) }
    /DISCARD/ : { *(.ARM.exidx*) *(.ARM.extab*) }
}
