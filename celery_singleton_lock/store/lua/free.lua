-- Frees one holder's locks, or withdraws one claim, for the command `singleton release`. The command has read the
-- records a moment ago, and names the token or the message that it saw. So whoever has taken over since is safe.
-- This does not stop the holder, which learns of its loss at its next heartbeat. If it runs a message, that run
-- counts as lost.
--   KEYS   the record and line of each of the holder's locks, or of the claim's job
--   args   count: how many records there are; for a holder, token and force; for a claim, run_name, call (the
--          name of its message) and ttl (the app's lease)
--   reply  kind: 'released'; 'gone', if it is no longer there; or 'refused', for a holder that seems alive
--include records lines runs

local locks = open_next_records(args.count)

-- Withdraws the claim, so that no more calls join it. Its message is not revoked, and still runs if it arrives. If
-- the run has followers, the claim stays for a lease without its task id.
local function free_claim()
  return withdraw_claim(prepare_job(locks[1]), args.run_name, args.call, args.ttl) and 'released' or 'gone'
end

-- Frees all of the token's permits, if it holds any. Without `force` it frees none unless the holder has missed a
-- heartbeat, which is so once a permit's `doubt` has passed.
local function free_permits()
  local kind = 'gone'
  for _, lock in ipairs(locks) do
    local permit = permit_of(lock, args.token)
    if permit and permit.fence then
      if now < permit.doubt and not args.force then return 'refused' end
      kind = 'released'
    end
  end
  for _, lock in ipairs(kind == 'released' and locks or {}) do set_permit(lock, args.token, false) end
  return kind
end

write_even_if_full()
local kind = args.run_name and free_claim() or free_permits()
advance_lines_and_save()
return cjson.encode({kind = kind})
