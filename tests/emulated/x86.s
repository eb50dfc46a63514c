# The ROM of a PC that calls one kernel. bochs.py supplies the call, and the memory page by page.
# The ROM's own addresses are in the upper half, which leaves the lower half to the host's.

.set ROM, 0xf0000
.set HIGH, 0xffff800000000000       # where physical memory is mapped
.set ROOT, 0x1000                   # the page tables that these lines fill in
.set FIRST_GIGABYTE, 0x2000
.set MAILBOX, 0x3000                # the kernel, its argument, and the address of a page fault
.set GDT, 0x4000
.set STACK, 0x80000
.set FAULT_STACK, 0x90000           # the kernel's own stack has a red zone

.code16
start:
    movl $FIRST_GIGABYTE + 3, ROOT
    movl $FIRST_GIGABYTE + 3, ROOT + 256 * 8
    movl $0x83, FIRST_GIGABYTE
    mov $gdt - start, %si           # loading the task register writes to the GDT, so copy it to RAM
    mov $GDT, %di
    mov $gdt_end - gdt, %cx
    rep movsb %cs:(%si), %es:(%di)
    mov $ROOT, %eax
    mov %eax, %cr3
    mov $0x40620, %eax              # PAE, SSE and XSAVE
    mov %eax, %cr4
    mov $0xc0000080, %ecx           # EFER: long mode
    rdmsr
    or $0x100, %eax
    wrmsr
    lgdtl %cs:low_gdt - start
    mov $0x80000033, %eax           # paging and protection
    mov %eax, %cr0
    ljmpl $8, $ROM + low - start

.code64
low:
    movabs $HIGH, %r15
    lea ROM + high - start(%r15), %rax
    jmp *%rax
high:
    lea STACK(%r15), %rsp
    lgdt high_gdt(%rip)
    lidt high_idt(%rip)
    mov $16, %ax
    ltr %ax
    movq $0, ROOT(%r15)
    mov %cr3, %rax
    mov %rax, %cr3
    xor %ecx, %ecx                  # XCR0: every register up to AVX-512, and the tiles
    xor %edx, %edx
    mov $0x600e7, %eax
    xsetbv
    xchg %bx, %bx                   # this stops Bochs in its debugger
    mov MAILBOX + 8(%r15), %rdi
    call *MAILBOX(%r15)
    movq $0, MAILBOX + 16(%r15)
    xchg %bx, %bx

page_fault:
    mov %rax, (%rsp)                # in the place of the error code
    mov %cr2, %rax
    or $1, %rax                     # so that a null pointer is not taken for the end
    movabs %rax, HIGH + MAILBOX + 16
    xchg %bx, %bx
    pop %rax
    iretq

gdt:
    .quad 0, 0x00209b0000000000
    .word 103, tss - start, 0x8900 + (ROM >> 16), 0
    .quad HIGH >> 32 & 0xffffffff
gdt_end:
tss:
    .skip 36
    .quad HIGH + FAULT_STACK
    .skip 60
idt:                                # any other exception ends Bochs with a triple fault
    .skip 14 * 16
    .word page_fault - start, 8, 0x8e01, ROM >> 16
    .quad HIGH >> 32 & 0xffffffff
low_gdt:
    .word gdt_end - gdt - 1
    .long GDT
high_gdt:
    .word gdt_end - gdt - 1
    .quad HIGH + GDT
high_idt:
    .word 15 * 16 - 1
    .quad HIGH + ROM + idt - start

.code16
.org 0xfff0                         # where a CPU starts
    ljmp $ROM >> 4, $0
.org 0x10000
