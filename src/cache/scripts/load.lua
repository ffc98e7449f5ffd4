-- Says whether KEYS[1] still has the value that was written at ARGV[1] and expires at ARGV[2], and if so
-- sets it to any ARGV[4] and what follows. With a KEYS[2], the key must be absent instead, and that lease
-- must hold the record ARGV[3] by the time of the write: deleting an absent key leaves no other trace.
local key, lease, e = KEYS[1], KEYS[2], open(KEYS[1])
local is_unchanged = e and e.timed and e.written_at == tonumber(ARGV[1]) and e.expire_at == tonumber(ARGV[2])
if lease then
  is_unchanged = redis.call('type', key).ok == 'none' and (not ARGV[4] or redis.call('get', lease) == ARGV[3])
end
if is_unchanged and ARGV[4] then redis.call('set', key, unpack(ARGV, 4)) end
return is_unchanged and 1 or 0
