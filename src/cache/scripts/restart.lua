-- Makes the times of the header ARGV[1] count from when Redis wrote it, unless the key has been written since.
local key = KEYS[1]
local e = open(key)
if not e or e.bytes ~= ARGV[1] then return end
local time = now()
local delay = math.min(time + redis.call('pttl', key) - e.expire_at - e.stale, time - e.written_at)
if delay > 0 then
  e.expire_at, e.written_at = e.expire_at + delay, e.written_at + delay
  redis.call('setrange', key, '0', header(e.length, e))
end
