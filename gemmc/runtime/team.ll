; A pool of a framework's own threads, for the length of one call.
;
; A parallel-for of OpenMP's takes several times as long as `pool.ll`'s, and a token has hundreds. So a call of many
; kernels is one parallel-for of the framework's: its first task leads, and each other one works at a mailbox. A task
; that gets no thread of its own only costs parallelism, since the leader takes back what is not started.

%team = type { ptr, ptr, i64, ptr }       ; the leader's function and its closure; the size; the mailboxes

@team_key = internal global i64 0         ; under which a thread finds the team that it leads

declare i32 @pthread_key_create(ptr, ptr)
declare i32 @pthread_setspecific(i64, ptr)
declare ptr @pthread_getspecific(i64)

; To be called once, before the rest.
define i32 @gemmc_allow_teams() {
  %error = call i32 @pthread_key_create(ptr @team_key, ptr null)
  ret i32 %error
}

define internal void @member(ptr %team, i64 %index) {
entry:
  %fields = load %team, ptr %team
  %size = extractvalue %team %fields, 2
  %boxes = extractvalue %team %fields, 3
  %is_leader = icmp eq i64 %index, 0
  br i1 %is_leader, label %lead, label %work
work:
  %own = getelementptr %mailbox, ptr %boxes, i64 %index
  call ptr @worker(ptr %own)
  ret void
lead:
  %key = load i64, ptr @team_key
  %function = extractvalue %team %fields, 0
  %closure = extractvalue %team %fields, 1
  call i32 @pthread_setspecific(i64 %key, ptr %team)
  call void %function(ptr %closure)
  call i32 @pthread_setspecific(i64 %key, ptr null)
  br label %dismiss
dismiss:
  %i = phi i64 [ 0, %lead ], [ %next, %dismiss ]
  %box = getelementptr %mailbox, ptr %boxes, i64 %i
  %worker_sleeps = getelementptr %mailbox, ptr %box, i64 0, i32 7
  call void @post(ptr %box, ptr null, ptr null, i64 0)
  fence seq_cst
  call void @wake(ptr %box, ptr %worker_sleeps)
  %next = add i64 %i, 1
  %more = icmp ult i64 %next, %size
  br i1 %more, label %dismiss, label %return
return:
  ret void
}

; Runs function(closure) as the leader of `size` threads, which the framework's `parallel_for` gives.
define void @gemmc_run_with_team(ptr %function, ptr %closure, i64 %size, ptr %parallel_for) {
entry:
  %team = alloca %team
  %boxes = alloca %mailbox, i64 %size, align 128
  %first = insertvalue %team poison, ptr %function, 0
  %second = insertvalue %team %first, ptr %closure, 1
  %third = insertvalue %team %second, i64 %size, 2
  %fields = insertvalue %team %third, ptr %boxes, 3
  store %team %fields, ptr %team
  br label %open
open:
  %i = phi i64 [ 0, %entry ], [ %next, %open ]
  %box = getelementptr %mailbox, ptr %boxes, i64 %i
  %worker_sleeps = getelementptr %mailbox, ptr %box, i64 0, i32 7
  store { i32, i32 } zeroinitializer, ptr %box
  store i32 0, ptr %worker_sleeps
  call void @furnish(ptr %box)
  call void @release(ptr %box)
  %next = add i64 %i, 1
  %more = icmp ult i64 %next, %size
  br i1 %more, label %open, label %run
run:
  call void %parallel_for(ptr @member, ptr %team, i64 %size)
  ret void
}

; The parallel-for of a leader. It runs any tasks past its team's size itself.
define void @gemmc_team_parallel_for(ptr %task, ptr %closure, i64 %count) {
entry:
  %key = load i64, ptr @team_key
  %team = call ptr @pthread_getspecific(i64 %key)
  %fields = load %team, ptr %team
  %size = extractvalue %team %fields, 2
  %boxes = extractvalue %team %fields, 3
  %shared = call i64 @llvm.umin.i64(i64 %size, i64 %count)
  call void @share_out(ptr %boxes, ptr %task, ptr %closure, i64 %shared)
  br label %check
check:
  %i = phi i64 [ %shared, %entry ], [ %next, %run ]
  %more = icmp ult i64 %i, %count
  br i1 %more, label %run, label %return
run:
  call void %task(ptr %closure, i64 %i)
  %next = add i64 %i, 1
  br label %check
return:
  ret void
}
