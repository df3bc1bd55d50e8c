; A kernel's parallel-for, on PyTorch's threads. A second pool would spin on the cores that PyTorch's next op needs.

%job = type { ptr, ptr }                  ; task, closure

; From PyTorch's stable C interface: begin, end, grain, a function of a range, and its context.
declare i32 @torch_parallel_for(i64, i64, i64, ptr, ptr)

define internal void @run_range(i64 %begin, i64 %end, ptr %job) {
entry:
  %fields = load %job, ptr %job
  %task = extractvalue %job %fields, 0
  %closure = extractvalue %job %fields, 1
  br label %check
check:
  %index = phi i64 [ %begin, %entry ], [ %next, %run ]
  %more = icmp slt i64 %index, %end
  br i1 %more, label %run, label %return
run:
  call void %task(ptr %closure, i64 %index)
  %next = add i64 %index, 1
  br label %check
return:
  ret void
}

define void @gemmc_torch_parallel_for(ptr %task, ptr %closure, i64 %count) {
  %job = alloca %job
  %half = insertvalue %job poison, ptr %task, 0
  %fields = insertvalue %job %half, ptr %closure, 1
  store %job %fields, ptr %job
  call i32 @torch_parallel_for(i64 0, i64 %count, i64 1, ptr @run_range, ptr %job)
  ret void
}
