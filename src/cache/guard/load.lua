-- One step, ARGV[1], of the load named ARGV[2]. Returns 0 if the load has lost its claim.
local ledger, snapshot, draft, step, generation = KEYS[1], KEYS[2], KEYS[3], ARGV[1], ARGV[2]
if step == 'begin' then
  if redis.call('type', ledger).ok ~= 'hash' then redis.call('unlink', ledger) end
  redis.call('hset', ledger, 'loading', generation)
elseif step == 'swap' then
  if redis.call('hget', ledger, 'loading') ~= generation or redis.call('exists', draft) == 0 then
    redis.call('unlink', draft)
    return 0
  end
  -- A full Redis allows this write, and after it any other.
  redis.call('rename', draft, snapshot)
  redis.call('persist', snapshot)
  redis.call('hset', ledger, 'manifest', ARGV[3], 'trusted', generation)
  redis.call('hdel', ledger, 'loading')
else
  -- The ledger's ids may go only while the snapshot that has them is in force, and no load is reading them.
  local state = redis.call('hmget', ledger, 'trusted', 'loading')
  if state[1] ~= generation or state[2] then return 0 end
  redis.call('hdel', ledger, unpack(ARGV, 3))
end
return 1
