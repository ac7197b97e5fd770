-- How a worker tells that a message was cancelled. A cancel leaves notes in two places.
--
-- In the set of revoked ids, each note is CANCELLED and one of these:
--   a task id         A caller may use an id again, so this ends only the calls that were made before the cancel.
--   a message's name  or the token of a delivery, where Redis had one. That ends this very message, even if nothing
--                     tells when it was sent. A running job's token also ends the steps of a workflow that it spans.
-- In a cancelled job's record, the state's `cancelled` says when that was. It ends the earlier calls that Redis did
-- not know of, such as followers, and calls under "wait" that have a countdown.
local CANCELLED = 'cancelled '
-- This and a cancelled task id is a member of that set once the result under the id belongs to a later call, or is
-- final. No message that was sent before the time in its score may store REVOKED over that result.
local KEEPS_RESULT = 'keeps result '
-- The score of this member grows with each cancel, so a worker can tell that there has been none since it last
-- looked. It is the set's highest score and a whole number, from which revoke.lua and sweep.lua take the expiry.
local LAST_CANCEL = 'last cancel'
-- For how many milliseconds the notes are kept: 30 days.
local CANCELLED_FOR = 2592000000

-- The score of a member, or nil. If the set is damaged, pcall returns an error table, which is no number.
local function score_of_note(revoked_key, member)
  return tonumber(redis.pcall('ZSCORE', revoked_key, member))
end

-- The score of the notes of a cancel at this time, in microseconds. It is when they expire, in milliseconds. Its
-- fraction tells apart a cancel and a call in the same millisecond.
local function score_of_time(micros)
  return micros / 1000 + CANCELLED_FOR
end

-- Notes a task id as cancelled at the time `at`. It is noted as revoked too, for `revoked_for` milliseconds, which
-- keeps calls from joining its message.
local function note_cancelled_id(revoked_key, id, at, revoked_for)
  redis.call('ZADD', revoked_key, score_of_time(at), CANCELLED .. id, now + revoked_for, id)
  redis.call('ZREM', revoked_key, KEEPS_RESULT .. id)
end

-- Each script that adds notes calls this once. It also removes the notes that have expired.
local function raise_last_cancel(revoked_key, at)
  local last = math.max(math.ceil(score_of_time(at)), (score_of_note(revoked_key, LAST_CANCEL) or 0) + 1)
  redis.call('ZADD', revoked_key, last, LAST_CANCEL)
  redis.call('ZREMRANGEBYSCORE', revoked_key, '-inf', now)
  keep_until(revoked_key, last)
end

-- Sets KEEPS_RESULT for a task id, if that was cancelled. It is called for a new call whose caller has chosen its id,
-- and `at` is that call's `sent_at`.
local function keep_result_of(revoked_key, id, at)
  if not score_of_note(revoked_key, CANCELLED .. id) then return end
  redis.call('ZADD', revoked_key, score_of_time(at), KEEPS_RESULT .. id)
  raise_last_cancel(revoked_key, at)
end

-- Whether a message was cancelled. `token` and `ticket` are those of its delivery, and may be nil. `jobs` lists its
-- job's record and, for a variant, the record that the variants share.
local function is_cancelled(revoked_key, some_message, token, ticket, jobs)
  -- A message from send_task does not say when it was sent. It is at least as old as its ticket number, and as its
  -- time at this worker (`age`). If it has neither, it may be newer than any cancel, so no note of a time ends it.
  local sent_by = tonumber(some_message.sent_at or ticket or some_message.age and (now + 1 - some_message.age) * 1000)
  -- A name or a token is noted only with its task id, so a message that was not cancelled costs one look-up.
  local id_score = some_message.id and score_of_note(revoked_key, CANCELLED .. some_message.id)
  if id_score then
    if sent_by and score_of_time(sent_by) <= id_score then return true end
    local name = not some_message.name_may_repeat and some_message.call
    if name and score_of_note(revoked_key, CANCELLED .. name) then return true end
    if token and score_of_note(revoked_key, CANCELLED .. token) then return true end
  end
  for _, spanning_token in ipairs(some_message.spanned_by or {}) do
    if score_of_note(revoked_key, CANCELLED .. spanning_token) then return true end
  end
  for _, record in ipairs(jobs) do
    local cancel = record.state.cancelled
    if cancel and sent_by and sent_by <= tonumber(cancel.at) and not (cancel.spared or {})[some_message.id] then
      return true
    end
  end
  return false
end
