// A Linux program that calls one kernel. qemu.py supplies the call, and the memory page by page.

.macro system number
    mov x8, \number
    svc 0
.endm

.macro receive words                // from standard input, onto the stack
    sub sp, sp, 32
    mov x0, 0
    mov x1, sp
    mov x2, 8 * \words
    system 63
.endm

.global _start
_start:
    mov x0, 11                      // rt_sigaction(SIGSEGV)
    adr x1, action
    mov x2, 0
    mov x3, 8
    system 134
    receive 2                       // the kernel and its argument
    ldp x1, x0, [sp]
    blr x1
    mov x0, 0
    system 93                       // exit

page_fault:
    mov x0, 1                       // write the address to standard output
    add x1, x1, 16
    mov x2, 8
    system 64
    receive 4                       // an address, a size, a file and an offset in it
    ldp x0, x1, [sp]
    ldp x4, x5, [sp, 16]
    mov x2, 7                       // readable, writable and executable
    mov x3, 0x11                    // shared and fixed
    system 222                      // mmap
    add sp, sp, 32
    ret

.balign 8
action:
    .quad page_fault, 4, 0, 0       // SA_SIGINFO
