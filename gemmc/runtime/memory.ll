; The memory of a call: the workspace that calls reuse, and the check that outputs overlap nothing.

@spare_workspace = internal global ptr null

declare ptr @aligned_alloc(i64, i64)
declare void @free(ptr)

; At least `bytes` of memory on a 128-byte boundary, or null. Its size is in the 128 bytes before it.
define ptr @gemmc_acquire_workspace(i64 %bytes) {
entry:
  %spare = atomicrmw xchg ptr @spare_workspace, ptr null acq_rel
  %none = icmp eq ptr %spare, null
  br i1 %none, label %allocate, label %measure
measure:
  %capacity = load i64, ptr %spare
  %fits = icmp ule i64 %bytes, %capacity
  br i1 %fits, label %return, label %allocate
allocate:
  call void @free(ptr %spare)
  %total = add i64 %bytes, 128
  %fresh = call ptr @aligned_alloc(i64 128, i64 %total)
  %failed = icmp eq ptr %fresh, null
  br i1 %failed, label %fail, label %note_size
note_size:
  store i64 %bytes, ptr %fresh
  br label %return
return:
  %block = phi ptr [ %spare, %measure ], [ %fresh, %note_size ]
  %memory = getelementptr i8, ptr %block, i64 128
  ret ptr %memory
fail:
  ret ptr null
}

; Keeps one workspace of up to 256 MiB for the next call, since fresh pages each cost a fault.
define void @gemmc_release_workspace(ptr %memory) {
entry:
  %block = getelementptr i8, ptr %memory, i64 -128
  %capacity = load i64, ptr %block
  %modest = icmp ule i64 %capacity, 268435456
  br i1 %modest, label %keep, label %return
keep:
  %displaced = atomicrmw xchg ptr @spare_workspace, ptr %block acq_rel
  br label %return
return:
  %unwanted = phi ptr [ %block, %entry ], [ %displaced, %keep ]
  call void @free(ptr %unwanted)
  ret void
}

; Frees the workspace that was kept, if no call is using it.
define void @gemmc_free_spare_workspace() {
  %spare = atomicrmw xchg ptr @spare_workspace, ptr null acq_rel
  call void @free(ptr %spare)
  ret void
}

; How many of the first `count` ranges of memory meet the one after them.
define i64 @gemmc_count_overlaps(ptr %ranges, i64 %count) {
entry:
  %last = getelementptr { i64, i64 }, ptr %ranges, i64 %count
  %mine = load { i64, i64 }, ptr %last
  %start = extractvalue { i64, i64 } %mine, 0
  %end = extractvalue { i64, i64 } %mine, 1
  br label %loop
loop:
  %range = phi ptr [ %ranges, %entry ], [ %next, %compare ]
  %found = phi i64 [ 0, %entry ], [ %found_now, %compare ]
  %finished = icmp eq ptr %range, %last
  br i1 %finished, label %return, label %compare
compare:
  %other = load { i64, i64 }, ptr %range
  %other_start = extractvalue { i64, i64 } %other, 0
  %other_end = extractvalue { i64, i64 } %other, 1
  %begins_before = icmp ult i64 %start, %other_end
  %ends_after = icmp ult i64 %other_start, %end
  %meets = and i1 %begins_before, %ends_after
  %one = zext i1 %meets to i64
  %found_now = add i64 %found, %one
  %next = getelementptr { i64, i64 }, ptr %range, i64 1
  br label %loop
return:
  ret i64 %found
}
