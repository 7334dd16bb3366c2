// What every test program is linked with: the FastRPC entry point and a few helpers.
//
// Methods 2 and 3 call the program's functions `first` and `second`. These, and the threads they start, find
//   r16  a shared buffer of 64 KiB, with the id of a queue at offset 4096
//   r17  VTCM, and r19 its resource id, once `acquire` has run
//   r18  this file's variables

.set BUFFER, 0
.set VTCM, 4
.set RESOURCE, 8
.set THREAD, 12
.set WORD, 16           // free for programs
.set DESCRIPTORS, 20    // bytes of slots used
.set SLOTS, 128
.set ATTRIBUTES, 512
.set STACK, 1024
.set STACK_SIZE, 8192

.bss
.p2align 7
variables:
    .skip STACK + STACK_SIZE

.text

.macro function name
    .p2align 4
    .type \name, @function
\name:
    allocframe(#0)
.endm

.macro end_function name
    dealloc_return
    .size \name, . - \name
.endm

// HMX instructions, which LLVM cannot assemble. They take r0 and r1; weights take r2 and r3.
.set ACTIVATION_HF, 0x920040e4 | 1 << 8
.set WEIGHT_HF, 0x9200e0ef | 2 << 16 | 3 << 8
.set WEIGHT_B, 0x9200e0e0 | 2 << 16 | 3 << 8
.set LOAD_BIAS, 0x9200c3fe
.set CLEAR_HF, 0xa6e0c013
.set STORE_HF, 0xa6e0e004 | 1 << 8
.set END_PACKET, 0xc000

// Where `prepare_hmx` puts things in VTCM.
.set ONES, 0
.set BIAS, 4096
.set OUTPUT, 6144

.globl hazards_skel_handle_invoke
function hazards_skel_handle_invoke
    r2 = extractu(r2, #5, #24)
    p0 = cmp.gtu(r2, #1)
    if (p0) jump 1f
    p0 = cmp.eq(r2, #0)
    r1:0 = combine(#0, #1)
    if (p0) memd(r3+#16) = r1:0
    r0 = #0
    dealloc_return
1:  r29 = add(r29, #-24)
    memd(r29+#0) = r17:16
    memd(r29+#8) = r19:18
    memd(r29+#16) = r21:20
    r20 = r2
    call load_variables
    p0 = cmp.eq(r16, #0)
    if (!p0) jump 2f
    r4 = memw(r3+#0)
    r4 = memw(r4+#0)
    r1:0 = combine(##65536, #0)
    r3:2 = combine(#0, #3)
    r5 = #0
    call HAP_mmap@PLT
    r16 = r0
    memw(r18+#BUFFER) = r0
2:  p0 = cmp.eq(r20, #2)
    if (!p0) jump 3f
    call first
    jump 4f
3:  call second
4:  r17:16 = memd(r29+#0)
    r19:18 = memd(r29+#8)
    r21:20 = memd(r29+#16)
    r0 = #0
end_function hazards_skel_handle_invoke

function load_variables
    r18 = add(pc, ##variables@PCREL)
    r16 = memw(r18+#BUFFER)
    r17 = memw(r18+#VTCM)
    r19 = memw(r18+#RESOURCE)
end_function load_variables

// Returns the attribute block, zeroed.
function blank
    r0 = add(r18, #ATTRIBUTES)
    r1 = #0
    r2 = #256
    call memset@PLT
end_function blank

// Takes all 8 MiB of VTCM, and HMX.
function acquire
    call blank
    call compute_resource_attr_init@PLT
    r0 = add(r18, #ATTRIBUTES)
    r1 = ##8 << 20
    r3:2 = combine(r1, r1)
    call compute_resource_attr_set_vtcm_param_v2@PLT
    r0 = add(r18, #ATTRIBUTES)
    r1 = #1
    call compute_resource_attr_set_hmx_param@PLT
    r0 = add(r18, #ATTRIBUTES)
    r1 = ##1000000
    call compute_resource_acquire@PLT
    memw(r18+#RESOURCE) = r0
    r0 = add(r18, #ATTRIBUTES)
    r1 = add(r18, #VTCM)
    r2 = add(r18, #WORD)
    call compute_resource_attr_get_vtcm_ptr_v2@PLT
    memw(r18+#WORD) = #0
    call load_variables
end_function acquire

function release
    r0 = r19
    call compute_resource_release@PLT
end_function release

function power_hmx
    call blank
    memb(r0+#0) = #13
    memb(r0+#8) = #1
    r1 = r0
    r0 = r18
    call HAP_power_set@PLT
end_function power_hmx

function lock_hmx
    r0 = r19
    call compute_resource_hmx_lock@PLT
end_function lock_hmx

function unlock_hmx
    r0 = r19
    call compute_resource_hmx_unlock@PLT
end_function unlock_hmx

// Powers and locks HMX, and writes two tiles of 1.0 and a bias block that scales by 1.0.
function prepare_hmx
    call power_hmx
    call acquire
    call lock_hmx
    r0 = #0x3c00
    v0.h = vsplat(r0)
    v1 = vsplat(r0)
    v2 = vxor(v2, v2)
    r0 = add(r17, #ONES)
    loop0(1f, #32)
1:  { vmem(r0++#1) = v0 }:endloop0
    vmem(r0+#0) = v1
    vmem(r0+#1) = v2
end_function prepare_hmx

.macro load_bias
    r0 = add(r17, #BIAS)
    .word LOAD_BIAS
.endm

// Sets r0 to r3 for a product of two tiles of ones.
.macro operands
    r0 = add(r17, #ONES)
    r2 = add(r17, #ONES + 2048)
    r1 = #2047
    r3 = #2047
.endm

// Sets r0 and r1 for a store.
.macro output
    r0 = add(r17, #OUTPUT)
    r1 = #0
.endm

// Issues all that it takes to put a tile of 32.0 at OUTPUT, and does not wait.
function start_product
    load_bias
    .word CLEAR_HF
    operands
    .word ACTIVATION_HF, WEIGHT_HF
    output
    .word STORE_HF
end_function start_product

// Returns a new descriptor for 256 bytes from r0 to r1, past the caches.
function describe
    r2 = memw(r18+#DESCRIPTORS)
    memw(r18+#DESCRIPTORS) += #16
    r2 = add(r18, r2)
    r2 = add(r2, #SLOTS)
    r3 = ##3 << 28 | 256
    memw(r2+#0) = #0
    memw(r2+#4) = r3
    memd(r2+#8) = r1:0
    release(r2):at
    r0 = r2
end_function describe

.macro transfer from, to
    r1:0 = combine(\to, \from)
    call describe
.endm

// Runs `entry` on a new thread.
.macro spawn entry
    r0 = add(pc, ##\entry@PCREL)
    call start_thread
.endm

function start_thread
    r29 = add(r29, #-8)
    memw(r29+#0) = r0
    call blank
    r1 = r0
    memb(r1+#0) = #0x74
    memb(r1+#17) = #-1
    r0 = #192
    memh(r1+#18) = r0
    r0 = #STACK_SIZE
    memw(r1+#24) = r0
    r0 = add(r18, #STACK)
    memw(r1+#28) = r0
    r0 = add(r18, #THREAD)
    r2 = add(pc, ##thread_entry@PCREL)
    r3 = memw(r29+#0)
    call qurt_thread_create@PLT
end_function start_thread

function thread_entry
    call load_variables
    callr r0
end_function thread_entry

.macro join
    r0 = memw(r18+#THREAD)
    r1 = add(r18, #ATTRIBUTES)
    call qurt_thread_join@PLT
.endm

.macro sleep microseconds
    r1:0 = combine(#0, ##\microseconds)
    call qurt_sleep@PLT
.endm
