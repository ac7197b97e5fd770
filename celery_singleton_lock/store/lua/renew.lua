-- The holders' heartbeat: extends their leases, and restores permits that Redis has lost. Each process that holds
-- locks runs this for all of them every third of a lease, and a prefork parent also runs it for its children.
--   KEYS   for each lease, the record and line of each of its locks
--   args   marker_ttl; leases: each has a holder. Only the holder's own process, which knows that the body is still
--          running, adds `restore`: its fence; its age; the epoch in which it was last renewed; within, how long
--          after an epoch's start it may be restored; and for a message, run, the stored fields of its run
--   reply  epoch: the epoch's start time; lost: the tokens that no longer hold all their locks. Only the holder's own
--          process acts on that, in locking/heartbeat.py. A prefork parent ignores the reply
--include records lines

-- Returns whether a permit with this limit can be restored in the lock. If the lock is full, it first frees every
-- permit that was not granted or renewed in this epoch, reserved ones included. A failover can bring back permits
-- whose holders have long finished, and a holder that is still running restores its own. A pause stays, but does
-- not count, because a pause lets running holders finish.
local function make_room_to_restore(lock, limit)
  if has_room(lock, limit) then return true end
  local pause = permit_of(lock, PAUSE_TOKEN)
  for token, permit in pairs(all_permits(lock)) do
    if permit and permit.epoch ~= epoch_start then set_permit(lock, token, false) end
  end
  local has_made_room = has_room(lock, limit)
  set_permit(lock, PAUSE_TOKEN, pause)
  return has_made_room
end

-- Builds the permit that a lease had at `lock`, its i-th, before Redis lost it, with the same fence and the same
-- end of max_hold (`cap`). For a job it also restores the active run. Returns nil if the permit may not be restored.
local function rebuild_permit(lease, lock, i)
  local its_holder, restore = lease.holder, lease.restore
  -- If the lease was renewed in this epoch, Redis has lost nothing: the permit has lapsed or was freed. And once
  -- the grace period is over, another holder may have come and gone.
  if not restore or restore.epoch == epoch_start or now >= epoch_start + restore.within then return end
  if not make_room_to_restore(lock, its_holder.limits[i]) then return end
  local since = now - restore.age
  local permit = {limit = its_holder.limits[i], since = since, fence = restore.fence,
    cap = its_holder.max_hold and since + its_holder.max_hold,
    worker = its_holder.worker, pid = its_holder.pid, task = its_holder.task, id = its_holder.id}
  if i == 1 and restore.run then
    for name, value in pairs(restore.run) do permit[name] = value end
    -- Only Redis knew whether the run has followers (`shared`), copies, or joined calls (`merged`, for a run that
    -- has a name, `gen`). All are assumed, so the run leaves its markers, and runs again if its worker dies.
    lock.state.run, permit.shared, permit.copied = its_holder.token, true, true
    lock.state.started = {call = permit.call, gen = permit.gen, id = its_holder.id, worker = its_holder.worker,
      tries = 1, merged = permit.gen and 1}
  end
  return permit
end

-- Extends each of a lease's permits to a full lease from now, but not past the end of max_hold (`cap`). Returns
-- false at the first lock whose permit is gone and cannot be restored. The holder has then lost its lease. Its
-- other permits are not freed here, and stay until it releases them or they lapse.
local function renew_lease(lease, locks)
  local its_holder = lease.holder
  for i, lock in ipairs(locks) do
    local permit = permit_of(lock, its_holder.token)
    if not (permit and permit.fence) then permit = rebuild_permit(lease, lock, i) end
    if not permit then return false end
    -- `beat` is the last heartbeat, and `doubt` is when the holder will have missed the next.
    permit.epoch, permit.beat, permit.doubt = epoch_start, now, now + its_holder.overdue_after
    permit.ends = math.min(now + its_holder.ttl, permit.cap or math.huge)
    -- A heartbeat can arrive just after hold_for_workflow.lua, and must not cut that permit back to one lease.
    if permit.workflow then permit.ends, permit.doubt = permit.cap, permit.cap end
    set_permit(lock, its_holder.token, permit)
    -- The note that the run has started must outlast the permit, until the broker has delivered the message again.
    local started = lock.state.run == its_holder.token and lock.state.started
    if started then started.ends, started.merged = permit.ends + args.marker_ttl, permit.merged or started.merged end
  end
  return true
end

write_even_if_full()
local lost = {}
for _, lease in ipairs(args.leases) do
  if not renew_lease(lease, open_next_records(#lease.holder.limits)) then lost[#lost + 1] = lease.holder.token end
end
advance_lines_and_save()
return cjson.encode({epoch = epoch_start, lost = lost})
