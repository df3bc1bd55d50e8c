; What the runtime needs of x86-64.

declare void @llvm.x86.sse2.pause()

define internal void @relax() {
  call void @llvm.x86.sse2.pause()
  ret void
}
