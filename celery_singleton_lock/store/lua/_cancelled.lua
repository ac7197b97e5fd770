-- How a worker tells that a message was cancelled. A cancel is stored in two places.
--
-- In the sorted set `revoked`, it adds notes. A note is a member made of the prefix CANCELLED and one of these:
--   a task id         A caller may use an id again, so this ends only the calls that were made before the cancel.
--   a message's name  or the token of a delivery, where Redis had one. That ends this very message, even if nothing
--                     tells when it was sent. A running job's token also ends the steps of a workflow that it spans.
-- finish.lua removes the notes of a message's name and token once the pool has dropped it. All others expire.
-- In a cancelled job's record, the state's `cancelled` says when that was. It ends the earlier calls that Redis did
-- not know of, such as followers, and calls under "wait" that have a countdown.
local CANCELLED = 'cancelled '
-- This prefix and a task id are a member of `revoked` if a cancel by that id has found no message, and the id may be
-- that of a workflow's step which has yet to be sent. Such a step is newer than the cancel, but ends all the same. The
-- note expires with the bare id (see note_cancelled_id), so no call joins a step that it ends. finish.lua removes it
-- once a message with that id has been dropped, so that the id can be used again.
local UNSENT_STEP = 'unsent step '
-- This prefix and a cancelled task id are a member of `revoked` once the result under that id must be left alone.
-- Either a later call has used the id again, or the result is final: control.cancel has stored REVOKED for a call
-- that had not started, or has found an outcome there. A worker that drops a cancelled message which was sent before
-- then stores no REVOKED under the id: see worker/cancelled.py. It cancels nothing.
local KEEPS_RESULT = 'keeps result '
-- A member of `revoked` whose score grows with each cancel, and with each KEEPS_RESULT. A worker's CancelChecker
-- polls it, and checks its messages with countdowns again only when it has changed. It is the set's highest score and
-- a whole number, from which revoke.lua and sweep.lua take the key's expiry.
local LAST_CANCEL = 'last cancel'
-- For how many milliseconds a cancel is kept, both as notes and in its job's record: 30 days. A message that arrives
-- later than that runs. A cancelled id also counts as revoked, but only for three hours.
local CANCELLED_FOR = 2592000000

-- The score of a member of `revoked`, or nil if it is absent. A damaged set also gives nil, as pcall returns an error
-- table, so there a message counts as not cancelled. (is_revoked in _runs.lua takes the opposite view.) A note that
-- has expired counts until a script removes it.
local function score_of_note(revoked_key, member)
  return tonumber(redis.pcall('ZSCORE', revoked_key, member))
end

-- Turns the time of a cancel, in microseconds, into the score of its notes, which is when they expire, in
-- milliseconds. The fraction keeps the microseconds. The time of a call is put through this too, so that it can be
-- compared with such a score.
local function score_of_time(micros)
  return micros / 1000 + CANCELLED_FOR
end

-- Notes a task id as cancelled at the time `at`, in microseconds. It also adds the bare id, as revoke.lua does, for
-- `revoked_for` milliseconds, which keeps calls from joining its message. It removes KEEPS_RESULT, since this cancel
-- covers the later call too, and UNSENT_STEP, since cancel.lua calls this for a message that it has found. It changes
-- no record and wakes nobody, and its caller has to call raise_last_cancel.
local function note_cancelled_id(revoked_key, id, at, revoked_for)
  redis.call('ZADD', revoked_key, score_of_time(at), CANCELLED .. id, now + revoked_for, id)
  redis.call('ZREM', revoked_key, KEEPS_RESULT .. id, UNSENT_STEP .. id)
end

-- Increases the score of LAST_CANCEL by at least 1, which makes workers check their messages with countdowns again.
-- It also removes the expired members of `revoked`, plain revokes included, and extends the key's expiry. cancel.lua,
-- cancel_id.lua and keep_result_of call it after they have added notes.
local function raise_last_cancel(revoked_key, at)
  local last = math.max(math.ceil(score_of_time(at)), (score_of_note(revoked_key, LAST_CANCEL) or 0) + 1)
  redis.call('ZADD', revoked_key, last, LAST_CANCEL)
  redis.call('ZREMRANGEBYSCORE', revoked_key, '-inf', now)
  keep_until(revoked_key, last)
end

-- Keeps messages that were sent before `at` from storing REVOKED under this task id (KEEPS_RESULT). It does nothing
-- unless the id is noted as cancelled, and those messages stay cancelled. claim.lua, draw_ticket.lua and
-- draw_number.lua call it for a new call whose caller has chosen its id, with that call's `sent_at`. cancel_notes.lua
-- calls it with the present time, when control.cancel has found the result final.
local function keep_result_of(revoked_key, id, at)
  if not score_of_note(revoked_key, CANCELLED .. id) then return end
  redis.call('ZADD', revoked_key, score_of_time(at), KEEPS_RESULT .. id)
  raise_last_cancel(revoked_key, at)
end

-- Whether a message was cancelled: by its task id, its name or its token, with a job that spans its workflow, or with
-- its own whole job. It changes nothing. deliver.lua and find_cancelled.lua call it. `token` and `ticket` (a ticket
-- number) are those of its delivery, and may be nil. `jobs` lists its job's record and, for a variant, the record
-- that the variants share. It is empty for a running job, which a cancel always notes by its token.
local function is_cancelled(revoked_key, some_message, token, ticket, jobs)
  -- `sent_by` is the latest time at which the call can have been made, in microseconds. A message has no `sent_at` if
  -- it came from send_task, say. It is then at least as old as its ticket number, or else as its countdown at this
  -- worker (`age`). With neither it may be newer than any cancel, so only a note of its name, its token or a spanning
  -- job's token ends it.
  local sent_by = tonumber(some_message.sent_at or ticket or some_message.age and (now + 1 - some_message.age) * 1000)
  -- A message's name or token is noted only together with its task id, so neither is looked up unless the id is
  -- there. A spanning job's token, below, is noted with that job's id, and so is always looked up.
  local id_score = some_message.id and score_of_note(revoked_key, CANCELLED .. some_message.id)
  if id_score then
    if sent_by and score_of_time(sent_by) <= id_score then return true end
    local is_later_step = some_message.is_step and some_message.parent -- Another task has sent it.
    if is_later_step and now < (score_of_note(revoked_key, UNSENT_STEP .. some_message.id) or 0) then return true end
    local name = not some_message.name_may_repeat and some_message.call
    if name and score_of_note(revoked_key, CANCELLED .. name) then return true end
    if token and score_of_note(revoked_key, CANCELLED .. token) then return true end
  end
  for _, spanning_token in ipairs(some_message.spanned_by or {}) do
    if score_of_note(revoked_key, CANCELLED .. spanning_token) then return true end
  end
  for _, record in ipairs(jobs) do
    -- `spared` has the task ids that were running when only the task's waiting calls were cancelled. Their retries
    -- keep the first message's `sent_at`, and have to go on.
    local cancel = record.state.cancelled
    if cancel and sent_by and sent_by <= tonumber(cancel.at) and not (cancel.spared or {})[some_message.id] then
      return true
    end
  end
  return false
end
