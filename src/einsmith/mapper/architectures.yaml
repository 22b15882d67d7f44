# The accelerators that `--arch` knows by name; docs/accelerators.md explains the keys.
# Each has its levels, and then the constraints that they have for each kind of problem.
# The figures are those of FactorFlow (github.com/EMJzero/FactorFlow, MIT licence, by Marco Ronzani).
# We add the classes, and take buffers to count bytes. Registers are as wide as what they keep.

eyeriss:
  levels:
    - {name: DRAM, type: memory, class: dram, keeps: [in, w, out],
       read_pj: 64, write_pj: 64, read_bw: 4, write_bw: 4}
    - {name: GlobalBuffer, type: memory, class: sram, size: 131072, word_bits: 8, keeps: [in, out],
       read_pj: 2.02, write_pj: 2.02, read_bw: 16, write_bw: 16}
    - {name: SACols, type: fanout, mesh: 14}
    - {name: SARows, type: fanout, mesh: 12}
    - {name: InRegister, type: memory, class: regfile, size: 24, keeps: [in],
       read_pj: 0.69, write_pj: 0.69, read_bw: 2, write_bw: 2}
    - {name: WRegister, type: memory, class: regfile, size: 384, keeps: [w],
       read_pj: 1.97, write_pj: 1.97, read_bw: 2, write_bw: 2}
    - {name: OutRegister, type: memory, class: regfile, size: 32, keeps: [out],
       read_pj: 1.34, write_pj: 1.34, read_bw: 2, write_bw: 2}
    - {name: Compute, type: compute, mac_pj: 0.21, cycles: 1}
  products:
    SACols: {dims: [M, K]}
    SARows: {dims: [M]}
    InRegister: {fixed: {M: 1, K: 1, N: 1}}
    WRegister: {fixed: {M: 1, N: 1}}
    OutRegister: {fixed: {K: 1, N: 1}}
  convolutions:
    SACols: {dims: [Q, M]}
    SARows: {dims: [S, C, M]}
    InRegister: {order: [S, R, Q, P, C, M], fixed: {M: 1, C: 1, P: 1, Q: 1, R: 1, S: 1}}
    WRegister: {order: [R, C, S, Q, P, M], fixed: {M: 1, P: 1, Q: 1, S: 1}}
    OutRegister: {order: [M, S, R, Q, P, C], fixed: {C: 1, P: 1, Q: 1, R: 1, S: 1}}

gemmini:
  levels:
    - {name: DRAM, type: memory, class: dram, keeps: [in, w, out],
       read_pj: 64, write_pj: 64, read_bw: 4, write_bw: 4}
    - {name: Scratchpad, type: memory, class: sram, size: 524288, word_bits: 8, keeps: [in, w],
       read_pj: 3.47, write_pj: 3.47, read_bw: 16, write_bw: 16}
    - {name: SARows, type: fanout, mesh: 16}
    - {name: Accumulator, type: memory, class: sram, size: 4096, word_bits: 8, keeps: [out],
       read_pj: 4.01, write_pj: 4.01, read_bw: 4, write_bw: 4}
    - {name: SACols, type: fanout, mesh: 16}
    - {name: Register, type: memory, class: regfile, size: 1, keeps: [w],
       read_pj: 0.01, write_pj: 0.01, read_bw: 1, write_bw: 1}
    - {name: Compute, type: compute, mac_pj: 0.28, cycles: 1}
  products:
    SARows: {dims: [M], fixed: {M: 16}}
    SACols: {dims: [K], fixed: {K: 16}}
    Register: {order: [M, K, N], fixed: {M: 1, K: 1, N: 16}}
  convolutions:
    SARows: {dims: [M]}
    Accumulator: {fixed: {M: 1, R: 1, S: 1}}
    SACols: {dims: [C]}
    Register: {order: [M, Q, C, R, S, P], fixed: {M: 1, Q: 1, C: 1, R: 1, S: 1}}

simba:
  levels:
    - {name: DRAM, type: memory, class: dram, keeps: [in, w, out],
       read_pj: 64, write_pj: 64, read_bw: 4, write_bw: 4}
    - {name: GlobalBuffer, type: memory, class: sram, size: 65536, word_bits: 8, keeps: [in, out],
       read_pj: 1.85, write_pj: 1.85, read_bw: 512, write_bw: 512}
    - {name: PEs, type: fanout, mesh: 16}
    - {name: PEInputBuffer, type: memory, class: sram, size: 8192, word_bits: 8, keeps: [in],
       read_pj: 30.26, write_pj: 30.26, read_bw: 512, write_bw: 512}
    - {name: DistributionBuffers, type: fanout, mesh: 4}
    - {name: PEWeightBuffer, type: memory, class: sram, size: 32768, word_bits: 8, keeps: [w],
       read_pj: 15.16, write_pj: 15.16, read_bw: 512, write_bw: 512}
    - {name: PEAccuBuffer, type: memory, class: sram, size: 1024, word_bits: 8, keeps: [out],
       read_pj: 3.93, write_pj: 3.93, read_bw: 512, write_bw: 512}
    - {name: RegMac, type: fanout, mesh: 4}
    - {name: PEWeightRegs, type: memory, class: regfile, size: 1, keeps: [w],
       read_pj: 0.7, write_pj: 0.7, read_bw: 512, write_bw: 512}
    - {name: Compute, type: compute, mac_pj: 0.32, cycles: 1}
  products:
    PEs: {dims: [K, M]}
    DistributionBuffers: {dims: [M]}
    RegMac: {dims: [K]}
  convolutions:
    PEs: {dims: [M, C]}
    DistributionBuffers: {dims: [M]}
    RegMac: {dims: [C]}

tpu:
  levels:
    - {name: DRAM, type: memory, class: dram, size: 8589934592, word_bits: 8, keeps: [in, out],
       read_pj: 560, write_pj: 560, read_bw: 4, write_bw: 4}
    - {name: WeightsDRAM, type: memory, class: dram, size: 8589934592, word_bits: 8, keeps: [w],
       read_pj: 560, write_pj: 560, read_bw: 4, write_bw: 4}
    - {name: UnifiedBuffer, type: memory, class: sram, size: 25165824, word_bits: 8, keeps: [in],
       read_pj: 19.66, write_pj: 19.66, read_bw: 16, write_bw: 16}
    - {name: WeightsFIFO, type: memory, class: sram, size: 262144, word_bits: 8, keeps: [w],
       read_pj: 2.11, write_pj: 2.11, read_bw: 4, write_bw: 4}
    - {name: SARows, type: fanout, mesh: 256}
    - {name: Accumulator, type: memory, class: sram, size: 4096, word_bits: 8, keeps: [out],
       read_pj: 3.03, write_pj: 3.03, read_bw: 4, write_bw: 4, buffering: 2}
    - {name: SACols, type: fanout, mesh: 256}
    - {name: Register, type: memory, class: regfile, size: 2, keeps: [w],
       read_pj: 0.01, write_pj: 0.01, read_bw: 1, write_bw: 1, buffering: 2}
    - {name: Compute, type: compute, mac_pj: 0.15, cycles: 1}
  products:
    SARows: {dims: [M], fixed: {M: 256}}
    SACols: {dims: [K], fixed: {K: 256}}
    Register: {order: [M, K, N], fixed: {M: 1, K: 1}}
  convolutions:
    DRAM: {order: [M, Q, C, R, S, P]}
    SARows: {dims: [M], fixed: {M: 256}}
    Accumulator: {order: [C, R, S], fixed: {C: 1, R: 1, S: 1}}
    SACols: {dims: [C], fixed: {C: 256}}
    Register: {order: [M, Q, C, R, S, P], fixed: {M: 1, Q: 1, C: 1, R: 1, S: 1}}
