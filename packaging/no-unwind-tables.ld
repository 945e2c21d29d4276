/* A panic aborts, so nothing unwinds through Rust code, but the compiler's tables for it are over a
   megabyte. Those of libgcc must stay: with RUST_BACKTRACE set, its unwinder aborts without them. */
SECTIONS {
    /DISCARD/ : { *.rcgu.o(.eh_frame .gcc_except_table .gcc_except_table.*) }
} INSERT AFTER .text;
