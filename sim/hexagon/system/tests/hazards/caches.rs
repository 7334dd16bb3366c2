//! Data that DMA, the host or another session would not see.

use hexagon_sim::Hazard::*;

use crate::harness::{Case, Then, prove};

#[test]
fn dma_reads_what_the_core_has_not_flushed() {
    let program = "
        call acquire
        memw(r16+#0) = #1
      + dccleana(r16)
        transfer r16, r17
      ! dmstart(r0)
        r0 = dmwait";
    prove(MissingFlush, program);
}

#[test]
fn dma_writes_under_a_dirty_line() {
    let program = "
        call acquire
        v0 = vxor(v0, v0)
        vmem(r16+#0) = v0
      + r1:0 = combine(#128, r16)
      + r3:2 = combine(#1, #2)
      + call qurt_mem_cache_clean@PLT
        transfer r17, r16
      ! dmstart(r0)
        r0 = dmwait";
    prove(MissingFlush, program);
}

#[test]
fn the_core_keeps_a_line_that_dma_has_written() {
    let program = "
        call acquire
        r0 = memw(r16+#0)
        transfer r17, r16
        dmstart(r0)
        r0 = dmwait
      + dcinva(r16)
      ! r0 = memw(r16+#0)";
    prove(MissingInvalidate, program);
}

#[test]
fn the_host_is_answered_before_a_flush() {
    let program = "
      ! memw(r16+#0) = #1
      + dccleana(r16)";
    prove(MissingFlush, program);
}

#[test]
fn a_response_is_queued_before_a_flush() {
    let program = "
        r29 = add(r29, #-8)
        r1:0 = memd(r16+#4096)
        r3:2 = combine(#0, #0)
        r4 = #0
        r5 = add(r18, #WORD)
        call dspqueue_import@PLT
        memw(r16+#0) = #1
      + dccleana(r16)
        r0 = memw(r18+#WORD)
        r1 = #0
        r3:2 = combine(#0, #0)
        r5:4 = combine(r18, #4)
        memw(r29+#0) = #-1
      ! call dspqueue_write@PLT
        dccleana(r16)";
    prove(MissingFlush, program);
}

#[test]
fn the_core_keeps_a_line_that_the_host_has_written() {
    let program = "
        r0 = memw(r16+#0)
second:
      + dcinva(r16)
      ! r0 = memw(r16+#0)";
    Case::new(program).then(Then::HostWrites).prove(MissingInvalidate);
}

#[test]
fn a_session_reads_what_another_has_not_flushed() {
    let program = "
        spawn writer
writer:
        sleep 10000
        memw(r16+#0) = #1
      + dccleana(r16)
second:
        sleep 20000
      ! r0 = memw(r16+#0)";
    Case::new(program).then(Then::OtherSession).prove(MissingFlush);
}

#[test]
fn a_session_keeps_a_line_that_another_has_written() {
    let program = "
        spawn writer
writer:
        sleep 10000
        memw(r16+#0) = #1
        dccleana(r16)
second:
        r0 = memw(r16+#0)
        sleep 20000
      + dcinva(r16)
      ! r0 = memw(r16+#0)";
    Case::new(program).then(Then::OtherSession).prove(MissingInvalidate);
}

#[test]
fn two_sessions_write_different_halves_of_a_line() {
    let program = "
        spawn writer
writer:
        sleep 10000
        memw(r16+#0) = #1
        sleep 20000
        dccleana(r16)
second:
        sleep 20000
      - r0 = add(r16, #64)
      + r0 = add(r16, #128)
      ! memw(r0+#0) = #2
        dccleana(r0)";
    Case::new(program).then(Then::OtherSession).prove(SharedLine);
}
