; What an exported layer needs where there is no Python: the child of a fork starts with an empty pool.

@llvm.global_ctors = appending global [1 x { i32, ptr, ptr }] [{ i32, ptr, ptr } { i32 65535, ptr @watch_forks, ptr null }]

declare i32 @pthread_atfork(ptr, ptr, ptr)
declare ptr @memset(ptr, i32, i64)

define internal void @forget_workers() {
  %end = getelementptr [1024 x %mailbox], ptr null, i64 1
  %bytes = ptrtoint ptr %end to i64
  call ptr @memset(ptr @gemmc_mailboxes, i32 0, i64 %bytes)
  ret void
}

define internal void @watch_forks() {
  call i32 @pthread_atfork(ptr null, ptr null, ptr @forget_workers)
  ret void
}
