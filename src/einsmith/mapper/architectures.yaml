# The accelerators that `--arch` knows by name; docs/accelerators.md explains the keys.
# The figures are those of FactorFlow (github.com/EMJzero/FactorFlow, MIT licence, by Marco Ronzani).

eyeriss:
  - &eyeriss_DRAM
    name: DRAM
    type: memory
    keeps: [in, w, out]
    read_pj: 64
    write_pj: 64
    read_bw: 4
    write_bw: 4
  - &eyeriss_GlobalBuffer
    name: GlobalBuffer
    type: memory
    size: 131072
    keeps: [in, out]
    read_pj: 2.02
    write_pj: 2.02
    read_bw: 16
    write_bw: 16
  - <<: &eyeriss_SACols
      name: SACols
      type: fanout
      mesh: 14
    dims: [M, K]
  - <<: &eyeriss_SARows
      name: SARows
      type: fanout
      mesh: 12
    dims: [M]
  - <<: &eyeriss_InRegister
      name: InRegister
      type: memory
      size: 24
      keeps: [in]
      read_pj: 0.69
      write_pj: 0.69
      read_bw: 2
      write_bw: 2
    fixed: {M: 1, K: 1, N: 1}
  - <<: &eyeriss_WRegister
      name: WRegister
      type: memory
      size: 384
      keeps: [w]
      read_pj: 1.97
      write_pj: 1.97
      read_bw: 2
      write_bw: 2
    fixed: {M: 1, N: 1}
  - <<: &eyeriss_OutRegister
      name: OutRegister
      type: memory
      size: 32
      keeps: [out]
      read_pj: 1.34
      write_pj: 1.34
      read_bw: 2
      write_bw: 2
    fixed: {K: 1, N: 1}
  - &eyeriss_Compute
    name: Compute
    type: compute
    mac_pj: 0.21
    cycles: 1

eyeriss_conv:
  - *eyeriss_DRAM
  - *eyeriss_GlobalBuffer
  - <<: *eyeriss_SACols
    dims: [Q, M]
  - <<: *eyeriss_SARows
    dims: [S, C, M]
  - <<: *eyeriss_InRegister
    order: [S, R, Q, P, C, M]
    fixed: {M: 1, C: 1, P: 1, Q: 1, R: 1, S: 1}
  - <<: *eyeriss_WRegister
    order: [R, C, S, Q, P, M]
    fixed: {M: 1, P: 1, Q: 1, S: 1}
  - <<: *eyeriss_OutRegister
    order: [M, S, R, Q, P, C]
    fixed: {C: 1, P: 1, Q: 1, R: 1, S: 1}
  - *eyeriss_Compute

gemmini:
  - &gemmini_DRAM
    name: DRAM
    type: memory
    keeps: [in, w, out]
    read_pj: 64
    write_pj: 64
    read_bw: 4
    write_bw: 4
  - &gemmini_Scratchpad
    name: Scratchpad
    type: memory
    size: 524288
    keeps: [in, w]
    read_pj: 3.47
    write_pj: 3.47
    read_bw: 16
    write_bw: 16
  - <<: &gemmini_SARows
      name: SARows
      type: fanout
      mesh: 16
    dims: [M]
    fixed: {M: 16}
  - &gemmini_Accumulator
    name: Accumulator
    type: memory
    size: 4096
    keeps: [out]
    read_pj: 4.01
    write_pj: 4.01
    read_bw: 4
    write_bw: 4
  - <<: &gemmini_SACols
      name: SACols
      type: fanout
      mesh: 16
    dims: [K]
    fixed: {K: 16}
  - <<: &gemmini_Register
      name: Register
      type: memory
      size: 1
      keeps: [w]
      read_pj: 0.01
      write_pj: 0.01
      read_bw: 1
      write_bw: 1
    order: [M, K, N]
    fixed: {M: 1, K: 1, N: 16}
  - &gemmini_Compute
    name: Compute
    type: compute
    mac_pj: 0.28
    cycles: 1

gemmini_conv:
  - *gemmini_DRAM
  - *gemmini_Scratchpad
  - <<: *gemmini_SARows
    dims: [M]
  - <<: *gemmini_Accumulator
    fixed: {M: 1, R: 1, S: 1}
  - <<: *gemmini_SACols
    dims: [C]
  - <<: *gemmini_Register
    order: [M, Q, C, R, S, P]
    fixed: {M: 1, Q: 1, C: 1, R: 1, S: 1}
  - *gemmini_Compute

simba:
  - &simba_DRAM
    name: DRAM
    type: memory
    keeps: [in, w, out]
    read_pj: 64
    write_pj: 64
    read_bw: 4
    write_bw: 4
  - &simba_GlobalBuffer
    name: GlobalBuffer
    type: memory
    size: 65536
    keeps: [in, out]
    read_pj: 1.85
    write_pj: 1.85
    read_bw: 512
    write_bw: 512
  - <<: &simba_PEs
      name: PEs
      type: fanout
      mesh: 16
    dims: [K, M]
  - &simba_PEInputBuffer
    name: PEInputBuffer
    type: memory
    size: 8192
    keeps: [in]
    read_pj: 30.26
    write_pj: 30.26
    read_bw: 512
    write_bw: 512
  - <<: &simba_DistributionBuffers
      name: DistributionBuffers
      type: fanout
      mesh: 4
    dims: [M]
  - &simba_PEWeightBuffer
    name: PEWeightBuffer
    type: memory
    size: 32768
    keeps: [w]
    read_pj: 15.16
    write_pj: 15.16
    read_bw: 512
    write_bw: 512
  - &simba_PEAccuBuffer
    name: PEAccuBuffer
    type: memory
    size: 1024
    keeps: [out]
    read_pj: 3.93
    write_pj: 3.93
    read_bw: 512
    write_bw: 512
  - <<: &simba_RegMac
      name: RegMac
      type: fanout
      mesh: 4
    dims: [K]
  - &simba_PEWeightRegs
    name: PEWeightRegs
    type: memory
    size: 1
    keeps: [w]
    read_pj: 0.7
    write_pj: 0.7
    read_bw: 512
    write_bw: 512
  - &simba_Compute
    name: Compute
    type: compute
    mac_pj: 0.32
    cycles: 1

simba_conv:
  - *simba_DRAM
  - *simba_GlobalBuffer
  - <<: *simba_PEs
    dims: [M, C]
  - *simba_PEInputBuffer
  - <<: *simba_DistributionBuffers
    dims: [M]
  - *simba_PEWeightBuffer
  - *simba_PEAccuBuffer
  - <<: *simba_RegMac
    dims: [C]
  - *simba_PEWeightRegs
  - *simba_Compute

tpu:
  - &tpu_DRAM
    name: DRAM
    type: memory
    size: 8589934592
    keeps: [in, out]
    read_pj: 560
    write_pj: 560
    read_bw: 4
    write_bw: 4
  - &tpu_WeightsDRAM
    name: WeightsDRAM
    type: memory
    size: 8589934592
    keeps: [w]
    read_pj: 560
    write_pj: 560
    read_bw: 4
    write_bw: 4
  - &tpu_UnifiedBuffer
    name: UnifiedBuffer
    type: memory
    size: 25165824
    keeps: [in]
    read_pj: 19.66
    write_pj: 19.66
    read_bw: 16
    write_bw: 16
  - &tpu_WeightsFIFO
    name: WeightsFIFO
    type: memory
    size: 262144
    keeps: [w]
    read_pj: 2.11
    write_pj: 2.11
    read_bw: 4
    write_bw: 4
  - <<: &tpu_SARows
      name: SARows
      type: fanout
      mesh: 256
    dims: [M]
    fixed: {M: 256}
  - &tpu_Accumulator
    name: Accumulator
    type: memory
    size: 4096
    keeps: [out]
    read_pj: 3.03
    write_pj: 3.03
    read_bw: 4
    write_bw: 4
    buffering: 2
  - <<: &tpu_SACols
      name: SACols
      type: fanout
      mesh: 256
    dims: [K]
    fixed: {K: 256}
  - <<: &tpu_Register
      name: Register
      type: memory
      size: 2
      keeps: [w]
      read_pj: 0.01
      write_pj: 0.01
      read_bw: 1
      write_bw: 1
      buffering: 2
    order: [M, K, N]
    fixed: {M: 1, K: 1}
  - &tpu_Compute
    name: Compute
    type: compute
    mac_pj: 0.15
    cycles: 1

tpu_conv:
  - <<: *tpu_DRAM
    order: [M, Q, C, R, S, P]
  - *tpu_WeightsDRAM
  - *tpu_UnifiedBuffer
  - *tpu_WeightsFIFO
  - <<: *tpu_SARows
    dims: [M]
    fixed: {M: 256}
  - <<: *tpu_Accumulator
    order: [C, R, S]
    fixed: {C: 1, R: 1, S: 1}
  - <<: *tpu_SACols
    dims: [C]
    fixed: {C: 256}
  - <<: *tpu_Register
    order: [M, Q, C, R, S, P]
    fixed: {M: 1, Q: 1, C: 1, R: 1, S: 1}
  - *tpu_Compute
