# frozen_string_literal: true

# Rails's Redis cache store, under a view's fragment cache and under the session middleware.

require 'logger'
require 'action_controller'
require 'active_support/all'
require 'rack/mock'

TTL = 2
LONG_TTL = 1000
ORIGIN_CALLS = Queue.new
CACHE = ActiveSupport::Cache.lookup_store(
  :redis_cache_store,
  url: "redis://127.0.0.1:#{ARGV.fetch(0)}",
  pool_size: 50,
  # Rails would turn an error or a timeout into a miss, and so hide it.
  error_handler: ->(exception:, **) { raise exception }
)

# Renders one cached fragment.
class PostsController < ActionController::Base
  prepend_view_path __dir__
  self.cache_store = CACHE
  self.perform_caching = true
  helper_method :origin

  def origin
    ORIGIN_CALLS << :call
    sleep 0.1
    'row'
  end
end

def together(&)
  Array.new(50) { Thread.new(&) }.map(&:value)
end

# Makes one request, whose block gets the session and returns the body.
def visit(cookie = nil)
  app = ->(env) { [200, {}, [yield(env['rack.session']).to_s]] }
  sessions = ActionDispatch::Session::CacheStore.new(app, cache: CACHE, expire_after: LONG_TTL)
  Rack::MockRequest.new(ActionDispatch::Cookies.new(sessions)).get('/', 'HTTP_COOKIE' => cookie)
end

def logins
  kept, ended = Array.new(2) { visit { |session| session[:user] = 'ada' }['Set-Cookie'][/[^;]+/] }
  visit(ended, &:destroy)
  { user: kept, after_logout: ended }.transform_values do |cookie|
    visit(cookie) { |session| session[:user] || 'nobody' }.body
  end
end

def state
  together { CACHE.increment('visits', 1, expires_in: LONG_TTL) }
  attempts = together { CACHE.write('import', 'owner', unless_exist: true, expires_in: LONG_TTL) }
  { counter: CACHE.read('visits', raw: true), holders: attempts.count(true), **logins }
end

# Loads the classes and compiles the template, before the callers start.
PostsController.render(template: 'menu', locals: { cached: false })
# Threads that race to build the pool can end up sharing one connection.
CACHE.redis
$stdout.sync = true
$stdin.each_line(chomp: true) do |line|
  next puts(state.map { |pair| pair.join('=') }.join(' ')) if line == 'state'

  ORIGIN_CALLS.clear
  rows = together { PostsController.render(template: 'menu', locals: { cached: true }).strip }
  puts "#{rows.count('row')} #{ORIGIN_CALLS.size}"
end
