-- An operator frees what was read a moment ago, unless it has changed hands since.
--   KEYS   record and line of each lock of one holder, or of the job of one claim
--   args   count, of those records; for a holder: token, force; for a claim: gen, call, ttl
--   reply  'released', 'gone', or 'refused' for a holder that has missed no heartbeat
--include records lines runs

local locks = open_locks(args.count)

local function free_claim()
  return withdraw(as_job(locks[1]), args.gen, args.call, args.ttl) and 'released' or 'gone'
end

local function free_permits()
  local kind = 'gone'
  for _, lock in ipairs(locks) do
    local permit = permit_of(lock, args.token)
    if permit and permit.fence then
      if now < permit.doubt and not args.force then return 'refused' end
      kind = 'released'
    end
  end
  for _, lock in ipairs(kind == 'released' and locks or {}) do put(lock, args.token, false) end
  return kind
end

write_even_if_full()
local kind = args.gen and free_claim() or free_permits()
save_all()
return cjson.encode({kind = kind})
