; What the runtime needs of AArch64.

declare void @llvm.aarch64.isb(i32)

; `yield` takes no time on most cores. A barrier takes about as long as x86's `pause`.
define internal void @relax() {
  call void @llvm.aarch64.isb(i32 15)
  ret void
}
